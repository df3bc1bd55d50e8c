// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=vectorize" --run | FileCheck %s

// Four blocks are folded into one vector of four totals. The two and a half that are left go one by one.
// CHECK-LABEL: func.func private @rows_
// CHECK:         scf.for %{{.*}} = %c0 to %c128 step %c64
// CHECK-NOT:       vector.reduction
// CHECK:           vector.shuffle {{.*}} [0, 8, 1, 9, 4, 12, 5, 13]
// CHECK:           vector.shuffle {{.*}} [2, 10, 3, 11, 6, 14, 7, 15]
// CHECK:           vector.store {{.*}} vector<4xf32>
// CHECK:         scf.for %{{.*}} = %c0 to %c40 step %c16
// CHECK:           vector.reduction <add>
#each = affine_map<(m, k) -> (m, k)>
#block = affine_map<(m, k) -> (m, k floordiv 16)>
func.func @f(%x: tensor<3x168xf32>, %start: tensor<3x11xf32>) -> tensor<3x11xf32> {
  %sums = linalg.generic {indexing_maps = [#each, #block], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x168xf32>) outs(%start : tensor<3x11xf32>) {
  ^bb0(%item: f32, %total: f32):
    %next = arith.addf %total, %item : f32
    linalg.yield %next : f32
  } -> tensor<3x11xf32>
  return %sums : tensor<3x11xf32>
}
