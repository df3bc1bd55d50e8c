// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=normalize-contractions" --split-input-file --run \
// RUN:   | FileCheck %s

// Leading loops fold into M. The start value and the rounding become an op of their own.
// CHECK-LABEL: func.func @layer
// CHECK:         %[[ROWS:.*]] = tensor.collapse_shape %arg0 {{.*}} into tensor<?x8xbf16>
// CHECK:         %[[SUMS:.*]] = "gemmc.gemm"(%[[ROWS]], %arg1,
// CHECK:         }) {accumulator = "f32", activations = "bf16", {{.*}} id = 0 {{.*}} -> tensor<?x4xf32>
// CHECK:         %[[WHOLE:.*]] = tensor.expand_shape %[[SUMS]]
// CHECK:         linalg.generic {{.*}} ins(%[[WHOLE]], %arg2 :
// CHECK:           arith.addf {{.*}} : f32
// CHECK:           arith.truncf
func.func @f(%x: tensor<?x?x8xbf16>, %w: tensor<4x8xbf16>, %c: tensor<?x?x4xbf16>) -> tensor<?x?x4xbf16> {
  %y = linalg.contract indexing_maps = [affine_map<(b, s, n, k) -> (b, s, k)>, affine_map<(b, s, n, k) -> (n, k)>,
                                        affine_map<(b, s, n, k) -> (b, s, n)>]
      ins(%x, %w : tensor<?x?x8xbf16>, tensor<4x8xbf16>) outs(%c : tensor<?x?x4xbf16>) -> tensor<?x?x4xbf16>
  return %y : tensor<?x?x4xbf16>
}

// -----

// Transposed weights are read in place.
// CHECK-LABEL: func.func @layer
// CHECK:         "gemmc.gemm"(%arg0, %arg1,
// CHECK:         }) {{.*}} loops = "mk,nk->mn"
func.func @f(%x: tensor<3x8xf32>, %w: tensor<4x8xf32>, %c: tensor<3x4xf32>) -> tensor<3x4xf32> {
  %empty = tensor.empty() : tensor<8x4xf32>
  %t = linalg.transpose ins(%w : tensor<4x8xf32>) outs(%empty : tensor<8x4xf32>) permutation = [1, 0]
  %y = linalg.matmul ins(%x, %t : tensor<3x8xf32>, tensor<8x4xf32>) outs(%c : tensor<3x4xf32>) -> tensor<3x4xf32>
  return %y : tensor<3x4xf32>
}

// -----

// Attention's second product: V is read, and the result written, with the heads between the rows and the columns.
// CHECK-LABEL: func.func @layer
// CHECK-NOT:     linalg.generic
// CHECK:         %[[SUMS:.*]] = "gemmc.gemm"(%arg0, %arg1,
// CHECK:         }) {{.*}} loops = "amk,kan->man"{{.*}} -> tensor<5x12xf32>
// CHECK-NEXT:    %[[BY_ROW:.*]] = tensor.expand_shape %[[SUMS]]
// CHECK-NEXT:    return %[[BY_ROW]]
func.func @f(%p: tensor<3x5x7xf32>, %v: tensor<7x3x4xf32>) -> tensor<5x3x4xf32> {
  %by_head = tensor.empty() : tensor<3x7x4xf32>
  %heads = linalg.transpose ins(%v : tensor<7x3x4xf32>) outs(%by_head : tensor<3x7x4xf32>) permutation = [1, 0, 2]
  %zeros = arith.constant dense<0.0> : tensor<3x5x4xf32>
  %y = linalg.batch_matmul ins(%p, %heads : tensor<3x5x7xf32>, tensor<3x7x4xf32>) outs(%zeros : tensor<3x5x4xf32>)
      -> tensor<3x5x4xf32>
  %by_row = tensor.empty() : tensor<5x3x4xf32>
  %z = linalg.transpose ins(%y : tensor<3x5x4xf32>) outs(%by_row : tensor<5x3x4xf32>) permutation = [1, 0, 2]
  return %z : tensor<5x3x4xf32>
}
