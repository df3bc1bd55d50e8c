// RUN: gemmc-opt %s --expand-depthwise --verify-diagnostics

func.func @f(%x: tensor<1x9x4xi32>, %w: tensor<3x4xi32>, %c: tensor<1x7x4xi32>) -> tensor<1x7x4xi32> {
  // expected-error @below {{must multiply floats or 8-bit integers}}
  %y = linalg.depthwise_conv_1d_nwc_wc ins(%x, %w : tensor<1x9x4xi32>, tensor<3x4xi32>)
      outs(%c : tensor<1x7x4xi32>) -> tensor<1x7x4xi32>
  return %y : tensor<1x7x4xi32>
}
