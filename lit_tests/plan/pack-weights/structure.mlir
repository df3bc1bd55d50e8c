// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pack-weights" --split-input-file --mlir-print-local-scope --run \
// RUN:   | FileCheck %s

// N = 19 is padded with zeros to two panels of 16. The GEMM's sizes are M, 32 and 7, and its epilogue sees 19 columns.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[ZEROS:.*]] = linalg.fill {{.*}} -> tensor<2x7x16x1xf32>
// CHECK:         %[[PACKED:.*]] = linalg.generic
// CHECK-SAME:      (d0 floordiv 16, d1, d0 mod 16, 0)
// CHECK-SAME:      outs(%[[ZEROS]]
// CHECK:         "gemmc.gemm"(%arg0, %[[PACKED]], %arg2, %{{[^,]*}}, %c32, %c7, %c19,
// CHECK:         }) {{.*}} encoding = {codes = "f32", layout = [16, 1, 0]}, {{.*}} -> tensor<?x19xf32>
module attributes {"gemmc.select-instruction" = {nr = 16}} {
func.func @f(%a: tensor<?x7xf32>, %b: tensor<7x19xf32> {gemmc.role = "constant"}, %c: tensor<?x19xf32>)
    -> tensor<?x19xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x7xf32>, tensor<7x19xf32>) outs(%c : tensor<?x19xf32>) -> tensor<?x19xf32>
  return %y : tensor<?x19xf32>
}
}

// -----

// Weights that come with the call are left for tile-registers to pack, a panel at a time.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     linalg.
// CHECK:         "gemmc.gemm"(%arg0, %arg1, %arg2, %{{[^,]*}}, %c32, %c7, %c19,
// CHECK:         }) {{.*}} encoding = {codes = "f32"}, {{.*}} -> tensor<?x19xf32>
module attributes {"gemmc.select-instruction" = {nr = 16}} {
func.func @f(%a: tensor<?x7xf32>, %b: tensor<7x19xf32>, %c: tensor<?x19xf32>)
    -> tensor<?x19xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x7xf32>, tensor<7x19xf32>) outs(%c : tensor<?x19xf32>) -> tensor<?x19xf32>
  return %y : tensor<?x19xf32>
}
}
