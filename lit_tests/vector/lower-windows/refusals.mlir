// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 until=gather-windows" --lower-windows 2>&1 | FileCheck %s

// CHECK: error: 'linalg.conv_1d' is on tensors; run bufferize first
func.func @f(%x: tensor<9xf32>, %w: tensor<3xf32>, %c: tensor<7xf32>) -> tensor<7xf32> {
  %y = linalg.conv_1d ins(%x, %w : tensor<9xf32>, tensor<3xf32>) outs(%c : tensor<7xf32>) -> tensor<7xf32>
  return %y : tensor<7xf32>
}
