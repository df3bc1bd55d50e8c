// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=infer-signature" --split-input-file --run \
// RUN:   | FileCheck %s

// The rows of %a and %c are one size, and the contraction makes K and N static.
// CHECK:      func.func @layer(
// CHECK-SAME:   {gemmc.name = "arg0", gemmc.shape = ["d0", 8]}
// CHECK-SAME:   {gemmc.name = "arg1", gemmc.shape = [8, 4]}
// CHECK-SAME:   {gemmc.name = "arg2", gemmc.shape = ["d0", 4]}
// CHECK-SAME:   -> (tensor<?x4xf32> {gemmc.shape = ["d0", 4]})
func.func @f(%a: tensor<?x?xf32>, %b: tensor<8x?xf32>, %c: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<8x?xf32>) outs(%c : tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

// -----

// CHECK: -> (tensor<?xf32> {gemmc.shape = ["3*B*S"]})
func.func @f(%x: tensor<?x?x3xf32> {gemmc.name = "x", gemmc.shape = ["B", "S", 3]}) -> tensor<?xf32> {
  %y = tensor.collapse_shape %x [[0, 1, 2]] : tensor<?x?x3xf32> into tensor<?xf32>
  return %y : tensor<?xf32>
}
