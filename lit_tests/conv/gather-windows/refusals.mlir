// RUN: gemmc-opt %s --gather-windows --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4xf32>) -> tensor<6xf32> {
  %zero = arith.constant 0.0 : f32
  // expected-error @below {{supported only on the axes that a convolution slides along}}
  %y = tensor.pad %x low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : tensor<4xf32> to tensor<6xf32>
  return %y : tensor<6xf32>
}

// -----

func.func @f(%x: tensor<9xf32>, %w: tensor<?xf32>, %c: tensor<7xf32>) -> tensor<7xf32> {
  // expected-error @below {{must have weights of a static shape}}
  %y = linalg.conv_1d ins(%x, %w : tensor<9xf32>, tensor<?xf32>) outs(%c : tensor<7xf32>) -> tensor<7xf32>
  return %y : tensor<7xf32>
}

// -----

func.func @f(%x: tensor<1x9x2xf32>, %w: tensor<3xf32>, %c: tensor<1x7x2xf32>) -> tensor<1x7x2xf32> {
  // expected-error @below {{slides over an operand but is not a convolution}}
  %y = linalg.pooling_nwc_max ins(%x, %w : tensor<1x9x2xf32>, tensor<3xf32>)
      outs(%c : tensor<1x7x2xf32>) -> tensor<1x7x2xf32>
  return %y : tensor<1x7x2xf32>
}
