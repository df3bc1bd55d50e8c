// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=bufferize" --map-threads --verify-diagnostics

!a = tensor<8x32xf16>
!b = tensor<8x32xf16>
!c = tensor<8x8xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  // expected-error @below {{is a GEMM; run tile-warps first}}
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
