// RUN: gemmc-opt %s --mark-untuned --verify-diagnostics

func.func @f(%x: tensor<9xf32>, %w: tensor<3xf32>, %c: tensor<7xf32>, %n: tensor<index>) -> tensor<7xf32> {
  %y = linalg.conv_1d ins(%x, %w : tensor<9xf32>, tensor<3xf32>) outs(%c : tensor<7xf32>) -> tensor<7xf32>
  %size = tensor.extract %n[] : tensor<index>
  // expected-error @below {{is no sum, product or quotient of the arguments' sizes}}
  %other = tensor.empty(%size) : tensor<?xf32>
  return %y : tensor<7xf32>
}
