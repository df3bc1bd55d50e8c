// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=split-k" --run | FileCheck %s

// Five tiles of K make four slices. The old epilogue, which adds C, follows their sum.
// CHECK:       #[[SLICES:.*]] = affine_map<(d0, d1, d2) -> (((d2 floordiv 32) * 4) floordiv 5, d0, d1)>
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[PARTIAL:.*]] = memref.alloc() : memref<36x16xf32>
// CHECK:         linalg.generic {indexing_maps = [{{.*}} outs(%{{.*}} : memref<4x9x16xf32>)
// CHECK:         outs(%[[PARTIAL]] : memref<36x16xf32>) attrs = {gemmc.epilogue}
// CHECK-COUNT-4: memref.subview %[[PARTIAL]]
// CHECK:         ^bb0(%[[A:.*]]: f32, %[[B:.*]]: f32, %[[C:.*]]: f32, %[[D:.*]]: f32, %[[ADDEND:.*]]: f32, %out: f32):
// CHECK-NEXT:      %[[AB:.*]] = arith.addf %[[A]], %[[B]]
// CHECK-NEXT:      %[[ABC:.*]] = arith.addf %[[AB]], %[[C]]
// CHECK-NEXT:      %[[ALL:.*]] = arith.addf %[[ABC]], %[[D]]
// CHECK-NEXT:      arith.addf %[[ALL]], %[[ADDEND]]
!a = tensor<9x152xf16>
!b = tensor<16x152xf16>
!c = tensor<9x16xf32>
module attributes {"gemmc.select-instances" = {instance = "f16_rc_64x64x32_2x2x1_32x32x16_padmnk_v8x8x8_compv3_intrawave_direct_split4"}} {
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
}
