// RUN: gemmc-opt %s --check-input --split-input-file --verify-diagnostics

func.func @softmax(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  // expected-error @below {{'linalg.softmax' is not supported}}
  %y = linalg.softmax dimension(1) ins(%x : tensor<4x8xf32>) outs(%x : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}

// -----

func.func @integers(%a: tensor<4x8xi16>, %b: tensor<8x16xi16>, %c: tensor<4x16xi32>)
    -> tensor<4x16xi32> {
  // expected-error @below {{'linalg.matmul' works on tensor<4x8xi16>}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xi16>, tensor<8x16xi16>) outs(%c : tensor<4x16xi32>) -> tensor<4x16xi32>
  return %y : tensor<4x16xi32>
}

// -----

func.func @buffers(%a: memref<4x8xf32>, %b: memref<8x16xf32>, %c: memref<4x16xf32>) {
  // expected-error @below {{works on memref<4x8xf32>}}
  linalg.matmul ins(%a, %b : memref<4x8xf32>, memref<8x16xf32>) outs(%c : memref<4x16xf32>)
  return
}

// -----

func.func @shifted(%x: tensor<5xf32>, %y: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{only permutations, broadcasts, `floordiv` blocks and windows are supported}}
  %z = linalg.generic {indexing_maps = [affine_map<(i) -> (i + 1)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%x : tensor<5xf32>) outs(%y : tensor<4xf32>) {
  ^bb0(%in: f32, %out: f32):
    linalg.yield %in : f32
  } -> tensor<4xf32>
  return %z : tensor<4xf32>
}
