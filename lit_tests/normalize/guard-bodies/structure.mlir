// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=guard-bodies" --split-input-file --run | FileCheck %s

// The indices are checked first, and the read itself cannot leave the table.
// CHECK-LABEL: func.func @layer(
// CHECK:         arith.maxui
// CHECK:         cf.assert %{{.*}}, "an index of 'linalg.generic' is outside an axis of size 9"
// CHECK:           %[[AT:.*]] = arith.select
// CHECK:           tensor.extract %arg0[%[[AT]]]
#each = affine_map<(i) -> (i)>
func.func @f(%table: tensor<9xf32>, %ids: tensor<?xi64>, %old: tensor<?xf32>) -> tensor<?xf32> {
  %y = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]}
      ins(%ids : tensor<?xi64>) outs(%old : tensor<?xf32>) {
  ^bb0(%id: i64, %out: f32):
    %at = arith.index_cast %id : i64 to index
    %item = tensor.extract %table[%at] : tensor<9xf32>
    linalg.yield %item : f32
  } -> tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// A divisor that is a literal needs no check, even where it comes in as an operand.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     cf.assert
// CHECK:         arith.divsi
#each = affine_map<(i) -> (i)>
func.func @f(%x: tensor<?xi64>) -> tensor<?xi64> {
  %three = arith.constant 3 : i64
  %y = linalg.generic {indexing_maps = [#each, affine_map<(i) -> ()>, #each], iterator_types = ["parallel"]}
      ins(%x, %three : tensor<?xi64>, i64) outs(%x : tensor<?xi64>) {
  ^bb0(%a: i64, %b: i64, %out: i64):
    %quotient = arith.divsi %a, %b : i64
    linalg.yield %quotient : i64
  } -> tensor<?xi64>
  return %y : tensor<?xi64>
}
