// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-rows" --run --split-input-file \
// RUN:   | FileCheck %s

// A reduction and its reader share one parallel loop, and go four rows at a time.
// CHECK-LABEL: func.func private @rows_
// CHECK:         scf.forall
// CHECK:           scf.for {{.*}} step %c4
// CHECK:             linalg.fill
// CHECK:             arith.addf
// CHECK:             arith.subf
// CHECK-NOT:     scf.forall (
#each = affine_map<(m, k) -> (m, k)>
#block = affine_map<(m, k) -> (m, k floordiv 32)>
func.func @f(%x: tensor<?x1000xf32>, %empty: tensor<?x32xf32>) -> tensor<?x1000xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x32xf32>) -> tensor<?x32xf32>
  %sums = linalg.generic {indexing_maps = [#each, #block], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x1000xf32>) outs(%zeros : tensor<?x32xf32>) {
  ^bb0(%item: f32, %total: f32):
    %next = arith.addf %total, %item : f32
    linalg.yield %next : f32
  } -> tensor<?x32xf32>
  %y = linalg.generic {indexing_maps = [#each, #block, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums : tensor<?x1000xf32>, tensor<?x32xf32>) outs(%x : tensor<?x1000xf32>) {
  ^bb0(%item: f32, %sum: f32, %out: f32):
    %less = arith.subf %item, %sum : f32
    linalg.yield %less : f32
  } -> tensor<?x1000xf32>
  return %y : tensor<?x1000xf32>
}

// -----

// Too little work for a second thread.
// CHECK-LABEL: func.func private @rows_
// CHECK-NOT:     scf.forall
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
