// RUN: gemmc-opt %s --bufferize --run | FileCheck %s

// An argument is never written, even as a destination.
// CHECK: %[[COPY:.*]] = memref.alloc
// CHECK: memref.copy %arg2, %[[COPY]]
// CHECK: linalg.matmul {{.*}} outs(%[[COPY]]
// CHECK: memref.copy %[[COPY]], %arg3
func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>)
    -> tensor<4x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
