// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 until=extract-kernels" --time-kernels=enabled=1 | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 until=time-kernels" --run | FileCheck %s --check-prefix=OFF
// RUN: not gemmc-opt %s --time-kernels=enabled=maybe 2>&1 | FileCheck %s --check-prefix=BAD

// BAD: error: time-kernels: the option enabled must be true or false

// 3 x 16 x 8 multiply-accumulates, on 8 x 16 weights of four bytes.
// CHECK-LABEL: func.func private @gemm_
// CHECK-DAG:     %[[PRODUCTS:.+]] = arith.constant 384 : index
// CHECK-DAG:     %[[BYTES:.+]] = arith.constant 512 : index
// CHECK:         %[[START:.+]] = {{.*}}call @gemmc_kernel_begins()
// CHECK:         gemmc.gemm
// CHECK:         call @gemmc_kernel_ends(%{{.+}}, %[[START]], %[[PRODUCTS]], %[[BYTES]], %
// OFF-NOT: gemmc_kernel
func.func @f(%x: tensor<3x8xf32>, %w: tensor<8x16xf32>, %y: tensor<3x16xf32>) -> tensor<3x16xf32> {
  %sums = linalg.matmul ins(%x, %w : tensor<3x8xf32>, tensor<8x16xf32>) outs(%y : tensor<3x16xf32>) -> tensor<3x16xf32>
  return %sums : tensor<3x16xf32>
}
