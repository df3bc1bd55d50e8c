// RUN: gemmc-opt %s --gemmc-pipeline=target=gfx942 --split-input-file --verify-diagnostics

!a = tensor<8x8xf32>
!b = tensor<8x8xf32>
!c = tensor<8x8xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  // expected-error @below {{multiplies f32 by f32, and gfx942 multiplies f16 by f16}}
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}

// -----

!a = tensor<8x32xf16>
!b = tensor<64x32xf16>
!c = tensor<8x64xf32>
module attributes {"gemmc.select-instances" = {instance = "f16_rc_64x64x32_2x2x1_32x32x16_nopad_v8x8x8_compv3_intrawave_direct_split1"}} {
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  // expected-error @below {{divisibility: M = 8 is not a multiple of 64, and it is not padded}}
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
}
