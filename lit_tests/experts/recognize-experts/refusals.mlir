// RUN: not gemmc-opt %s --recognize-experts=stack=3 2>&1 | FileCheck %s

// It refuses no IR: what it does not recognize stays a plain op.
// CHECK: error: recognize-experts has no option 'stack'; it has none
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  return %x : tensor<4xf32>
}
