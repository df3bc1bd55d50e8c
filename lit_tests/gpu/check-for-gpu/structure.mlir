// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=check-for-gpu" --run | FileCheck %s

// A softmax is reductions of rows and elementwise ops, which a GPU has kernels for.
// CHECK-COUNT-2: "reduction"
func.func @f(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %y = linalg.softmax dimension(1) ins(%x : tensor<?x8xf32>) outs(%x : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}
