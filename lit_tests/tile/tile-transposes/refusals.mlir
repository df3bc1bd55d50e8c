// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=pass-destinations" --tile-transposes 2>&1 | FileCheck %s

// CHECK: error: 'linalg.transpose' is on tensors; run bufferize first
func.func @f(%x: tensor<8x9xf32>, %init: tensor<9x8xf32>) -> tensor<9x8xf32> {
  %y = linalg.transpose ins(%x : tensor<8x9xf32>) outs(%init : tensor<9x8xf32>) permutation = [1, 0]
  return %y : tensor<9x8xf32>
}
