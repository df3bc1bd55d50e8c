// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-registers" --split-input-file --run \
// RUN:   | FileCheck %s

// Weights given at run time are packed a panel at a time, and each tile has its own sums and epilogue.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.for %{{.*}} = %c0 to %c48 step %c16
// CHECK:           linalg.generic {{.*}} outs(%[[PANEL:[^ ]*]] : memref<1x8x16x1xf32>)
// CHECK:           scf.for
// CHECK:             %[[SUMS:.*]] = memref.alloc(%{{.*}}) : memref<?x16xf32>
// CHECK:             "gemmc.micro_kernel"(%{{[^,]*}}, %[[PANEL]], %[[SUMS]],
// CHECK-NOT:         accumulates
// CHECK:             %[[REAL:.*]] = memref.subview %[[SUMS]]
// CHECK-NEXT:        linalg.generic {{.*}} ins(%[[REAL]],
func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x47xf32>, %c: tensor<?x47xf32>)
    -> tensor<?x47xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x47xf32>) outs(%c : tensor<?x47xf32>) -> tensor<?x47xf32>
  return %y : tensor<?x47xf32>
}

// -----

// Ten rows are two tiles of five.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.for %{{.*}} = %c0 to %c2 step %c1
// CHECK:           %[[SUMS:.*]] = memref.alloc() : memref<5x16xf32>
// CHECK:           "gemmc.micro_kernel"({{.*}}, %[[SUMS]], %c5, %c8)
func.func @f(%a: tensor<10x8xf32>, %b: tensor<8x16xf32>, %c: tensor<10x16xf32>)
    -> tensor<10x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<10x8xf32>, tensor<8x16xf32>) outs(%c : tensor<10x16xf32>) -> tensor<10x16xf32>
  return %y : tensor<10x16xf32>
}

// -----

// Eight are five and three, since the eight sums of four rows only just cover an FMA's latency.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.for %[[TILE:.*]] = %c0 to %c2 step %c1
// CHECK-NEXT:      arith.muli %[[TILE]], %c5
func.func @f(%a: tensor<8x8xf32>, %b: tensor<8x16xf32>, %c: tensor<8x16xf32>)
    -> tensor<8x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<8x8xf32>, tensor<8x16xf32>) outs(%c : tensor<8x16xf32>) -> tensor<8x16xf32>
  return %y : tensor<8x16xf32>
}

// -----

// Half of the last panel is padding, which a second micro-kernel leaves out.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.if
// CHECK-NEXT:      "gemmc.micro_kernel"
// CHECK:           only_columns = 8
// CHECK-NEXT:    } else {
// CHECK-NEXT:      "gemmc.micro_kernel"
// CHECK-NOT:       only_columns
func.func @f(%a: tensor<12x600xf32>, %b: tensor<600x55xf32> {gemmc.role = "constant"}, %c: tensor<12x55xf32>)
    -> tensor<12x55xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<12x600xf32>, tensor<600x55xf32>) outs(%c : tensor<12x55xf32>) -> tensor<12x55xf32>
  return %y : tensor<12x55xf32>
}
