// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pass-destinations" --split-input-file --run \
// RUN:   | FileCheck %s

// %c is read only by the iteration that overwrites it, so it may be the output itself.
// CHECK:      func.func @layer(
// CHECK-SAME:   %arg3: tensor<?x16xf32> {gemmc.in_place = ["arg2"], gemmc.role = "output", gemmc.shape = ["d0", 16]}
// CHECK:        "gemmc.gemm"({{.*}}, %arg3) (
func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x16xf32>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// Here the product reads it too.
// CHECK: %arg2: tensor<4x4xf32> {gemmc.role = "output"}
!t = tensor<4x4xf32>
func.func @f(%a: !t, %b: !t) -> !t {
  %y = linalg.matmul ins(%a, %b : !t, !t) outs(%a : !t) -> !t
  return %y : !t
}
