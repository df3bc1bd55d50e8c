// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=read-in-place" --run --split-input-file | FileCheck %s
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 until=fuse" --read-in-place --split-input-file 2>&1 \
// RUN:   | FileCheck %s --check-prefix=EARLY

// EARLY: error: {{.*}} is on tensors; run bufferize first

// Rows of K x N weights are added four at a time. More rows of activations keep the GEMM.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.if
// CHECK-NOT:       gemmc.gemm
// CHECK-COUNT-4:   math.fma
// CHECK:         } else {
// CHECK:           gemmc.gemm
func.func @f(%a: tensor<?x42xf32>, %b: tensor<42x35xf32>, %c: tensor<?x35xf32>) -> tensor<?x35xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x42xf32>, tensor<42x35xf32>) outs(%c : tensor<?x35xf32>) -> tensor<?x35xf32>
  return %y : tensor<?x35xf32>
}

// -----

// Constant weights are packed ahead of time.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         gemmc.gemm
func.func @f(%a: tensor<1x42xf32>, %b: tensor<42x35xf32> {gemmc.role = "constant"}, %c: tensor<1x35xf32>)
    -> tensor<1x35xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<1x42xf32>, tensor<42x35xf32>) outs(%c : tensor<1x35xf32>) -> tensor<1x35xf32>
  return %y : tensor<1x35xf32>
}
