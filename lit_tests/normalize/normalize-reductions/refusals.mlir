// RUN: gemmc-opt %s --normalize-reductions --verify-diagnostics

func.func @f(%x: tensor<4x8xf32>, %c: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{is a named op; run generalize first}}
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4x8xf32>) outs(%c : tensor<4xf32>) dimensions = [1]
  return %y : tensor<4xf32>
}
