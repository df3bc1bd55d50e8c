// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=extract-kernels" --tile-threads="m=2 n=3 k=2" --run \
// RUN:   | FileCheck %s

// The options fix the grid, whatever threads the target has. The slices are added to what the matmul started from.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.forall (%{{.*}}) in (12)
// CHECK:           "gemmc.gemm"
// CHECK:         scf.forall (%{{.*}}) in (12)
// CHECK:           %[[START:.*]] = memref.subview %arg2
// CHECK:           linalg.generic {{.*}} ins(%{{[^,]*}}, %[[START]] :
func.func @f(%a: tensor<?x7xf32>, %b: tensor<7x19xf32>, %c: tensor<?x19xf32>) -> tensor<?x19xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x7xf32>, tensor<7x19xf32>) outs(%c : tensor<?x19xf32>) -> tensor<?x19xf32>
  return %y : tensor<?x19xf32>
}
