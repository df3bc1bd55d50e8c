// RUN: gemmc-opt %s --gather-windows --verify-diagnostics

func.func @f(%x: tensor<9xf32>, %w: tensor<?xf32>, %c: tensor<7xf32>) -> tensor<7xf32> {
  // expected-error @below {{its weights have a dynamic shape; run mark-untuned first}}
  %y = linalg.conv_1d ins(%x, %w : tensor<9xf32>, tensor<?xf32>) outs(%c : tensor<7xf32>) -> tensor<7xf32>
  return %y : tensor<7xf32>
}
