// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-registers" --split-input-file --run \
// RUN:   | FileCheck %s

// Weights given at run time are packed a panel at a time, and each tile has its own sums and epilogue.
// CHECK: scf.for %{{.*}} = %c0 to %c48 step %c16
// CHECK:   linalg.generic {{.*}} outs(%{{.*}} : tensor<1x8x16x1xf32>) {{.*}}gemmc.decode
// CHECK:   scf.for
// CHECK:     linalg.fill {{.*}} tensor<?x16xf32>
// CHECK:     gemmc.plan
// CHECK:     gemmc.epilogue
// CHECK:   } {gemmc.row_tiles}
func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x47xf32>, %c: tensor<?x47xf32>)
    -> tensor<?x47xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x47xf32>) outs(%c : tensor<?x47xf32>) -> tensor<?x47xf32>
  return %y : tensor<?x47xf32>
}

// -----

// Eight rows are two tiles of four.
// CHECK: outs(%{{.*}} : tensor<4x16xf32>) {{.*}}gemmc.plan
func.func @f(%a: tensor<8x8xf32>, %b: tensor<8x16xf32>, %c: tensor<8x16xf32>)
    -> tensor<8x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<8x8xf32>, tensor<8x16xf32>) outs(%c : tensor<8x16xf32>) -> tensor<8x16xf32>
  return %y : tensor<8x16xf32>
}
