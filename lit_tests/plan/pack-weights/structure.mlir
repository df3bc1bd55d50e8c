// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pack-weights" --mlir-print-local-scope --run \
// RUN:   | FileCheck %s

// N = 19 is padded with zeros to two panels of 16. The epilogue sees only the real columns.
// CHECK:      %[[ZEROS:.*]] = linalg.fill {{.*}} -> tensor<2x7x16x1xf32>
// CHECK:      %[[PACKED:.*]] = linalg.generic
// CHECK-SAME:   (d0 floordiv 16, d1, d0 mod 16, 0)
// CHECK-SAME:   outs(%[[ZEROS]] {{.*}}gemmc.decode
// CHECK:      %[[SUMS:.*]] = linalg.generic
// CHECK-SAME:   (d1 floordiv 16, d2, d1 mod 16, 0)
// CHECK-SAME:   ins(%arg0, %[[PACKED]] {{.*}} tensor<?x32xf32>
// CHECK:      tensor.extract_slice %[[SUMS]][0, 0] [%{{.*}}, 19]
module attributes {"gemmc.select-instruction" = {nr = 16}} {
func.func @f(%a: tensor<?x7xf32>, %b: tensor<7x19xf32>, %c: tensor<?x19xf32>)
    -> tensor<?x19xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x7xf32>, tensor<7x19xf32>) outs(%c : tensor<?x19xf32>) -> tensor<?x19xf32>
  return %y : tensor<?x19xf32>
}
}
