// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=select-instances" --split-input-file --run | FileCheck %s

// A dynamic M has classes. Few rows take low tiles, and many take large ones.
// CHECK: instances = [{most = {{[0-9]+}} : i64, name = "f16_rc_16x{{[^"]*}}"}
// CHECK-SAME: {name = "f16_rc_{{(128|256)}}x128x{{[^"]*}}_padm_v8x8x8_{{[^"]*}}_split1"}]
!a = tensor<?x1024xf16>
!b = tensor<2048x1024xf16>
!c = tensor<?x2048xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}

// -----

// Rows of 7 and of 10 elements allow vectors of 1 and of 2.
// CHECK: instances = [{name = "bf16_rr_{{[^"]*}}_padmnk_v1x2x2_
!a = tensor<5x7xbf16>
!b = tensor<7x10xbf16>
!c = tensor<5x10xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}

// -----

// A is always row-major, so here it is transposed first.
// CHECK:      %[[A:.*]] = linalg.generic {{.*}} ins(%arg0 : tensor<16x24xf16>) outs(%{{.*}} : tensor<24x16xf16>)
// CHECK:      "gemmc.gemm"(%[[A]], %arg1,
// CHECK:      instances = [{name = "f16_rr_{{[^"]*}}"}], loops = "mk,kn->mn"
func.func @f(%a: tensor<16x24xf16>, %b: tensor<16x8xf16>, %c: tensor<24x8xf32>) -> tensor<24x8xf32> {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : tensor<16x24xf16>, tensor<16x8xf16>) outs(%c : tensor<24x8xf32>) -> tensor<24x8xf32>
  return %y : tensor<24x8xf32>
}
