// RUN: not gemmc-opt %s --factor-scales 2>&1 | FileCheck %s

// CHECK: error: 'linalg.matmul' is not as normalize-contractions leaves it
func.func @f(%a: tensor<2x8xi8>, %b: tensor<8x4xi8>, %c: tensor<2x4xi32>) -> tensor<2x4xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<2x8xi8>, tensor<8x4xi8>) outs(%c : tensor<2x4xi32>) -> tensor<2x4xi32>
  return %y : tensor<2x4xi32>
}
