// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=bufferize" --tile-blocks --verify-diagnostics

!a = tensor<?x256xf16>
!b = tensor<512x256xf16>
!c = tensor<?x512xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  // expected-error @below {{has an instance for each class of M; run branch-on-rows first}}
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
