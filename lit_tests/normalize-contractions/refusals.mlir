// RUN: gemmc-opt %s --normalize-contractions --split-input-file --verify-diagnostics

func.func @dynamic_k(%a: tensor<4x?xf32>, %b: tensor<?x16xf32>, %c: tensor<4x16xf32>)
    -> tensor<4x16xf32> {
  // expected-error @below {{has N = 16 and K = d0; both must be static}}
  %y = linalg.matmul ins(%a, %b : tensor<4x?xf32>, tensor<?x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}

// -----

func.func @row_sums(%x: tensor<4x8xf32>, %c: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{is a reduction but not a contraction}}
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4x8xf32>) outs(%c : tensor<4xf32>) dimensions = [1]
  return %y : tensor<4xf32>
}

// -----

!t = tensor<2x4x4xf32>
func.func @batch(%a: !t, %b: !t, %c: !t) -> !t {
  // expected-error @below {{has a batch loop}}
  %y = linalg.batch_matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}
