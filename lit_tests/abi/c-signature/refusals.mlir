// RUN: gemmc-opt %s --c-signature --split-input-file --verify-diagnostics

// expected-error @below {{must take row-major memrefs and return nothing; run bufferize first}}
func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>)
    -> tensor<4x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}

// -----

// expected-error @below {{has no valid shape or role on argument 0}}
func.func @f(%x: memref<?xf32>) {
  return
}
