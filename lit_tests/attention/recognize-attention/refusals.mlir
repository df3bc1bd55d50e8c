// RUN: gemmc-opt %s --recognize-attention --verify-diagnostics

func.func @f(%x: tensor<?xf32>, %n: tensor<index>) -> tensor<?xf32> {
  %size = tensor.extract %n[] : tensor<index>
  // expected-error @below {{is no sum, product or quotient of the arguments' sizes}}
  %other = tensor.empty(%size) : tensor<?xf32>
  %y = arith.maximumf %x, %other : tensor<?xf32>
  return %y : tensor<?xf32>
}
