// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=return-faults" --split-input-file --run | FileCheck %s

// CHECK:      func.func @layer({{.*}}) -> i64
// CHECK-SAME:   gemmc.faults = ["an index of 'linalg.generic' is outside an axis of size 9"]
// CHECK-NOT:    cf.assert
// CHECK:        cf.cond_br
// CHECK:        %[[FAULT:.*]] = arith.constant 1 : i64
// CHECK-NEXT:   return %[[FAULT]]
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
