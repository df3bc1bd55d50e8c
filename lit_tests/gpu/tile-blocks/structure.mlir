// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=tile-blocks" --split-input-file --run | FileCheck %s

// 16 rows of blocks by 2, taken 8 rows at a time. Nothing is padded, so every size is static.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.forall (%{{.*}}) in (32) {
// CHECK:           arith.remui %{{.*}}, %c8
// CHECK:           %[[A:.*]] = memref.subview %arg0[%[[ROW:.*]], 0] [64, 32]
// CHECK:           %[[B:.*]] = memref.subview %arg1[%[[COLUMN:.*]], 0] [64, 32]
// CHECK:           %[[Y:.*]] = memref.subview %arg3[%[[ROW]], %[[COLUMN]]] [64, 64]
// CHECK:           %[[C:.*]] = memref.subview %arg2[%[[ROW]], %[[COLUMN]]] [64, 64]
// CHECK:           "gemmc.gemm"(%[[A]], %[[B]], %[[C]], %c64, %c64, %c32, %c64, %[[ROW]], %[[COLUMN]], %c0, %[[Y]])
// CHECK:             arith.addf
!a = tensor<1024x32xf16>
!b = tensor<128x32xf16>
!c = tensor<1024x128xf32>
module attributes {"gemmc.select-instances" = {instance = "f16_rc_64x64x32_2x2x1_16x16x16_nopad_v8x8x8_compv3_direct_split1"}} {
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
}

// -----

// Each slice of K has blocks of its own. Those at the edges are smaller.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.forall (%{{.*}}) in (8) {
// CHECK:           %[[ROWS:.*]] = index.minu %{{.*}}, %c64
// CHECK:           %[[COLUMNS:.*]] = index.minu %{{.*}}, %c64
// CHECK:           %[[A:.*]] = memref.subview %arg0[%{{.*}}, 0] [%[[ROWS]], 88]
// CHECK:           %[[B:.*]] = memref.subview %arg1[%{{.*}}, 0] [%[[COLUMNS]], 88]
// CHECK:           %[[SUMS:.*]] = memref.subview %{{.*}} [%[[ROWS]], %[[COLUMNS]]] [1, 1]
// CHECK:           "gemmc.gemm"(%[[A]], %[[B]], %[[ROWS]], %[[COLUMNS]], {{.*}}, %[[SUMS]])
!a = tensor<70x88xf16>
!b = tensor<72x88xf16>
!c = tensor<70x72xf32>
module attributes {"gemmc.select-instances" = {instance = "f16_rc_64x64x32_2x2x1_16x16x16_padmnk_v8x8x8_compv3_direct_split2"}} {
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
}
