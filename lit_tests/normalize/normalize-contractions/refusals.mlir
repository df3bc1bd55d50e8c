// RUN: gemmc-opt %s --normalize-contractions --split-input-file --verify-diagnostics

func.func @wide_integers(%a: tensor<4x8xi32>, %b: tensor<8x16xi32>, %c: tensor<4x16xi32>) -> tensor<4x16xi32> {
  // expected-error @below {{is a reduction but not a contraction; run normalize-reductions first}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xi32>, tensor<8x16xi32>) outs(%c : tensor<4x16xi32>) -> tensor<4x16xi32>
  return %y : tensor<4x16xi32>
}

// -----

func.func @convolution(%x: tensor<9xf32>, %w: tensor<3xf32>, %c: tensor<7xf32>) -> tensor<7xf32> {
  // expected-error @below {{is a convolution; run gather-windows first}}
  %y = linalg.conv_1d ins(%x, %w : tensor<9xf32>, tensor<3xf32>) outs(%c : tensor<7xf32>) -> tensor<7xf32>
  return %y : tensor<7xf32>
}
