// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=lower-pack" --split-input-file --run \
// RUN:   | FileCheck %s

// Weights stored N x K are transposed in 8x8 blocks, and the ragged rest is copied by scalars.
// CHECK-LABEL: func.func private @rows_
// CHECK:         vector.load {{.*}} vector<8xf16>
// CHECK:         vector.shuffle {{.*}} [0, 8, 1, 9, 2, 10, 3, 11] : vector<8xi16>
// CHECK:         vector.store
// CHECK:         memref.store
// CHECK-NOT:     linalg.generic
// CHECK:         return
// CHECK:       func.func @layer_prepare(
// CHECK-NEXT:    call @rows_
func.func @f(%x: tensor<3x21xf16>, %w: tensor<19x21xf16> {gemmc.role = "constant"}, %c: tensor<3x19xf32>)
    -> tensor<3x19xf32> {
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<3x21xf16>, tensor<19x21xf16>) outs(%c : tensor<3x19xf32>) -> tensor<3x19xf32>
  return %y : tensor<3x19xf32>
}

// -----

// Stored K x N, they are only copied.
// CHECK-LABEL: func.func private @rows_
// CHECK:         vector.load
// CHECK-NOT:     vector.shuffle
// CHECK:         vector.store
// CHECK:       func.func @layer_prepare(
// CHECK-NEXT:    call @rows_
func.func @f(%a: tensor<6x9xf32>, %b: tensor<9x32xf32> {gemmc.role = "constant"}, %c: tensor<6x32xf32>)
    -> tensor<6x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<6x9xf32>, tensor<9x32xf32>) outs(%c : tensor<6x32xf32>) -> tensor<6x32xf32>
  return %y : tensor<6x32xf32>
}
