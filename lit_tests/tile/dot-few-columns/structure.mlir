// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=dot-few-columns" --run --split-input-file \
// RUN:   | FileCheck %s
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 until=fuse" --dot-few-columns --split-input-file 2>&1 \
// RUN:   | FileCheck %s --check-prefix=EARLY

// EARLY: error: {{.*}} is on tensors; run bufferize first

// Three columns of eight are not packed, though they are constant. K x N ones are turned into rows first.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         %[[ROWS:.*]] = memref.alloc() : memref<3x42xf32>
// CHECK:         linalg.generic {{.*}} ins(%arg1 : memref<42x3xf32>) outs(%[[ROWS]] :
// CHECK:         scf.for
// CHECK:           linalg.generic {{.*}} ins(%[[ROWS]], {{.*}}gemmc.dots = 3
// CHECK-NOT:     "gemmc.gemm"
// CHECK:         return
func.func @f(%a: tensor<?x42xf32>, %b: tensor<42x3xf32> {gemmc.role = "constant"}, %c: tensor<?x3xf32>)
    -> tensor<?x3xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x42xf32>, tensor<42x3xf32>) outs(%c : tensor<?x3xf32>) -> tensor<?x3xf32>
  return %y : tensor<?x3xf32>
}

// -----

// Five fill more than half a vector.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     gemmc.dots
// CHECK:         "gemmc.gemm"
func.func @f(%a: tensor<?x42xf32>, %b: tensor<42x5xf32>, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x42xf32>, tensor<42x5xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}
