// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=fuse" --emit-bytecode -o %t
// RUN: gemmc-opt %t | FileCheck %s
// RUN: gemmc-opt %s --emit-bytecode | gemmc-opt --gemmc-pipeline="target=avx2 threads=1 until=fuse" | FileCheck %s
// CHECK: "gemmc.gemm"
func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>) -> tensor<4x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
