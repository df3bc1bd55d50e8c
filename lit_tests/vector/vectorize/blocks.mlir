// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=vectorize" --run \
// RUN:   | FileCheck %s

// The lanes are folded for four blocks at once, and then for each that is left. A block's one value is loaded once.
// CHECK-LABEL: func.func private @rows_
// CHECK:         scf.for %{{.*}} = %c0 to %c896 step %c128
// CHECK-NOT:       scf.for
// CHECK:           vector.store {{.*}} vector<4xf32>
// CHECK:         scf.for %{{.*}} = %c0 to %c104 step %c32
// CHECK:           arith.addf {{.*}} : vector<8xf32>
// CHECK:           vector.reduction <add>
// CHECK:         scf.for %{{.*}} = %c0 to %c1000 step %c32
// CHECK:           memref.load
// CHECK:           scf.for
// CHECK:             arith.subf {{.*}} : vector<8xf32>
#each = affine_map<(m, k) -> (m, k)>
#block = affine_map<(m, k) -> (m, k floordiv 32)>
func.func @f(%x: tensor<3x1000xf32>, %empty: tensor<3x32xf32>) -> tensor<3x1000xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<3x32xf32>) -> tensor<3x32xf32>
  %sums = linalg.generic {indexing_maps = [#each, #block], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x1000xf32>) outs(%zeros : tensor<3x32xf32>) {
  ^bb0(%item: f32, %total: f32):
    %next = arith.addf %total, %item : f32
    linalg.yield %next : f32
  } -> tensor<3x32xf32>
  %y = linalg.generic {indexing_maps = [#each, #block, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums : tensor<3x1000xf32>, tensor<3x32xf32>) outs(%x : tensor<3x1000xf32>) {
  ^bb0(%item: f32, %sum: f32, %out: f32):
    %less = arith.subf %item, %sum : f32
    linalg.yield %less : f32
  } -> tensor<3x1000xf32>
  return %y : tensor<3x1000xf32>
}
