// RUN: gemmc-opt %s --expand-depthwise --verify-diagnostics

func.func @f(%x: tensor<1x9x?xf32>, %w: tensor<3x?xf32>, %c: tensor<1x7x?xf32>) -> tensor<1x7x?xf32> {
  // expected-error @below {{its weights have a dynamic shape; run mark-untuned first}}
  %y = linalg.depthwise_conv_1d_nwc_wc ins(%x, %w : tensor<1x9x?xf32>, tensor<3x?xf32>)
      outs(%c : tensor<1x7x?xf32>) -> tensor<1x7x?xf32>
  return %y : tensor<1x7x?xf32>
}
