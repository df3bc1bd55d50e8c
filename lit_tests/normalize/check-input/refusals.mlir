// RUN: gemmc-opt %s --check-input --split-input-file --verify-diagnostics

func.func @scatter(%x: tensor<4xf32>, %at: tensor<4x1xindex>) -> tensor<4xf32> {
  // expected-error @below {{'tensor.scatter' is not supported}}
  %y = tensor.scatter %x into %x[%at] scatter_dims([0]) unique
      : (tensor<4xf32>, tensor<4xf32>, tensor<4x1xindex>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

func.func @complex(%a: tensor<4x4xcomplex<f32>>) -> tensor<4x4xcomplex<f32>> {
  // expected-error @below {{'linalg.copy' works on tensor<4x4xcomplex<f32>>}}
  %y = linalg.copy ins(%a : tensor<4x4xcomplex<f32>>) outs(%a : tensor<4x4xcomplex<f32>>) -> tensor<4x4xcomplex<f32>>
  return %y : tensor<4x4xcomplex<f32>>
}

// -----

func.func @buffers(%a: memref<4x8xf32>, %b: memref<8x16xf32>, %c: memref<4x16xf32>) {
  // expected-error @below {{works on memref<4x8xf32>}}
  linalg.matmul ins(%a, %b : memref<4x8xf32>, memref<8x16xf32>) outs(%c : memref<4x16xf32>)
  return
}
