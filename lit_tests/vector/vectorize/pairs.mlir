// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=vectorize" --run | FileCheck %s

// A vector of two lanes has no room for four totals, so blocks of two go one by one.
// CHECK-LABEL: func.func private @rows_
// CHECK:         scf.for %{{.*}} = %c0 to %c168 step %c2
// CHECK:           vector.reduction <add>
#each = affine_map<(m, k) -> (m, k)>
#block = affine_map<(m, k) -> (m, k floordiv 2)>
func.func @f(%x: tensor<3x168xf32>, %start: tensor<3x84xf32>) -> tensor<3x84xf32> {
  %sums = linalg.generic {indexing_maps = [#each, #block], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x168xf32>) outs(%start : tensor<3x84xf32>) {
  ^bb0(%item: f32, %total: f32):
    %next = arith.addf %total, %item : f32
    linalg.yield %next : f32
  } -> tensor<3x84xf32>
  return %sums : tensor<3x84xf32>
}
