// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=tile-blocks" --run | FileCheck %s

// Five tiles of K make four slices, whose blocks only store their sums. The epilogue, which adds C, follows their sum.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         %[[PARTIAL:.*]] = memref.alloc() : memref<4x9x16xf32>
// CHECK:         scf.forall (%{{.*}}) in (4) {
// CHECK:           %[[SUMS:.*]] = memref.subview %[[PARTIAL]][%[[SLICE:.*]], 0, 0] [1, 9, 16]
// CHECK:           %[[TILES:.*]] = arith.muli %[[SLICE]], %c5
// CHECK-NEXT:      %[[FIRST:.*]] = index.ceildivu %[[TILES]], %c4
// CHECK-NEXT:      %[[START:.*]] = arith.muli %[[FIRST]], %c32
// CHECK:           %[[STOP:.*]] = index.minu %{{.*}}, %c152
// CHECK-NEXT:      %[[DEPTH:.*]] = arith.subi %[[STOP]], %[[START]]
// CHECK-NEXT:      "gemmc.gemm"(%arg0, %arg1, {{.*}}, %[[START]], %[[DEPTH]], %[[SUMS]])
// CHECK:           ^bb0(%{{.*}}: index, %{{.*}}: index, %[[SUM:.*]]: f32, %{{.*}}: f32):
// CHECK-NEXT:        "gemmc.yield"(%[[SUM]])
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
