// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=bufferize" --tile-blocks --verify-diagnostics

!a = tensor<64x64xf16>
!b = tensor<64x64xf16>
!c = tensor<64x64xf32>
module attributes {"gemmc.select-instances" = {instance = "f16_rc_64x64x32_2x2x1_16x16x16_nopad_v8x8x8_compv3_direct_split2"}} {
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  // expected-error @below {{has an instance that splits K; run split-k first}}
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
}
