// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=vectorize" --run | FileCheck %s
// RUN: sed 's/constant 19/constant 20/' %s | gemmc-opt --gemmc-pipeline=until=guard-bodies | FileCheck %s --check-prefix=UNCLAMPED

// Columns in another order are gathered from within a row. An order that could lead outside the row is checked.
// CHECK-LABEL: func.func private @rows_
// CHECK:         arith.minui {{.*}} : vector<8xi32>
// CHECK:         vector.gather
// CHECK-NOT:     cf.assert
// UNCLAMPED:   cf.assert
func.func @f(%x: tensor<?x20xf32>, %order: tensor<20xi32>, %out: tensor<?x20xf32>) -> tensor<?x20xf32> {
  %y = linalg.generic {indexing_maps = [affine_map<(m, k) -> (m, k)>, affine_map<(m, k) -> (k)>,
                                        affine_map<(m, k) -> (m, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%x, %order : tensor<?x20xf32>, tensor<20xi32>) outs(%out : tensor<?x20xf32>) {
  ^bb0(%unused: f32, %column: i32, %old: f32):
    %last = arith.constant 19 : i32
    %within = arith.minui %column, %last : i32
    %m = linalg.index 0 : index
    %k = arith.index_cast %within : i32 to index
    %value = tensor.extract %x[%m, %k] : tensor<?x20xf32>
    linalg.yield %value : f32
  } -> tensor<?x20xf32>
  return %y : tensor<?x20xf32>
}
