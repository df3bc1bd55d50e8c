// RUN: gemmc-opt %s --normalize-contractions --split-input-file --verify-diagnostics

func.func @first_row(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<1x16xf32>) -> tensor<1x16xf32> {
  // expected-error @below {{must walk the whole of each operand}}
  %y = linalg.generic {indexing_maps = [affine_map<(b, n, k) -> (0, k)>, affine_map<(b, n, k) -> (k, n)>,
                                        affine_map<(b, n, k) -> (b, n)>],
                       iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<1x16xf32>) {
  ^bb0(%p: f32, %q: f32, %sum: f32):
    %product = arith.mulf %p, %q : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<1x16xf32>
  return %y : tensor<1x16xf32>
}

// -----

func.func @row_sums(%x: tensor<4x8xf32>, %c: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{is a reduction but not a contraction}}
  %y = linalg.reduce { arith.addf } ins(%x : tensor<4x8xf32>) outs(%c : tensor<4xf32>) dimensions = [1]
  return %y : tensor<4xf32>
}

// -----

func.func @lonely(%a: tensor<2x4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>) -> tensor<4x16xf32> {
  // expected-error @below {{has a loop that only one operand uses}}
  %y = linalg.generic {
      indexing_maps = [affine_map<(m, n, j, k) -> (j, m, k)>, affine_map<(m, n, j, k) -> (k, n)>,
                       affine_map<(m, n, j, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction", "reduction"]}
      ins(%a, %b : tensor<2x4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>) {
  ^bb0(%x: f32, %w: f32, %sum: f32):
    %product = arith.mulf %x, %w : f32
    %total = arith.addf %sum, %product : f32
    linalg.yield %total : f32
  } -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}

// -----

func.func @wide_integers(%a: tensor<4x8xi32>, %b: tensor<8x16xi32>, %c: tensor<4x16xi32>) -> tensor<4x16xi32> {
  // expected-error @below {{must multiply floats or 8-bit integers, and sum them in f32, bf16, f16 or i32}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xi32>, tensor<8x16xi32>) outs(%c : tensor<4x16xi32>) -> tensor<4x16xi32>
  return %y : tensor<4x16xi32>
}

// -----

func.func @convolution(%x: tensor<9xf32>, %w: tensor<3xf32>, %c: tensor<7xf32>) -> tensor<7xf32> {
  // expected-error @below {{is a convolution; run gather-windows first}}
  %y = linalg.conv_1d ins(%x, %w : tensor<9xf32>, tensor<3xf32>) outs(%c : tensor<7xf32>) -> tensor<7xf32>
  return %y : tensor<7xf32>
}
