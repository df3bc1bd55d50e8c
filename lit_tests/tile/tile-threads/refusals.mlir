// RUN: gemmc-opt %s --tile-threads --split-input-file --verify-diagnostics

!t = tensor<2x4x4xf32>
func.func @batch(%a: !t, %b: !t, %c: !t) -> !t {
  // expected-error @below {{has a batch loop but no epilogue; run fuse first}}
  %y = linalg.batch_matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}

// -----

func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<16x4xf32>) -> tensor<16x4xf32> {
  // expected-error @below {{is not a plain M x N x K product; run normalize-contractions first}}
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>,
                                        affine_map<(m, n, k) -> (n, m)>]
      ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<16x4xf32>) -> tensor<16x4xf32>
  return %y : tensor<16x4xf32>
}
