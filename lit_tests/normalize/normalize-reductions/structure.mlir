// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=normalize-reductions" --split-input-file --run | FileCheck %s

// Over the last axes: the rows of a matrix.
// CHECK-LABEL: func.func @layer(
// CHECK:         ["parallel", "reduction"]} ins(%{{.*}} : tensor<?x40xf32>) outs(%{{.*}} : tensor<?x1xf32>)
func.func @f(%x: tensor<?x5x8xf32>, %c: tensor<?xf32>) -> tensor<?xf32> {
  %y = linalg.reduce { arith.maximumf } ins(%x : tensor<?x5x8xf32>) outs(%c : tensor<?xf32>) dimensions = [1, 2]
  return %y : tensor<?xf32>
}

// -----

// Down the columns: a loop in the body of an elementwise op.
// CHECK-LABEL: func.func @layer(
// CHECK:         iterator_types = ["parallel"]}
// CHECK:           scf.for
// CHECK:             tensor.extract
func.func @f(%x: tensor<?x8xf32>, %c: tensor<8xf32>) -> tensor<8xf32> {
  %y = linalg.reduce { arith.addf } ins(%x : tensor<?x8xf32>) outs(%c : tensor<8xf32>) dimensions = [0]
  return %y : tensor<8xf32>
}
