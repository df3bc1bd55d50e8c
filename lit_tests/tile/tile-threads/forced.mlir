// RUN: gemmc-opt %s --tile-threads="m=2 n=3 k=2" --run | FileCheck %s

// A bare matmul tiles too. Its slices are added to what it started from.
// CHECK: scf.forall (%{{.*}}) in (12)
// CHECK:   linalg.matmul
// CHECK: scf.forall (%{{.*}}) in (12) shared_outs(%{{.*}} = %arg2)
func.func @f(%a: tensor<?x7xf32>, %b: tensor<7x19xf32>, %c: tensor<?x19xf32>)
    -> tensor<?x19xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x7xf32>, tensor<7x19xf32>) outs(%c : tensor<?x19xf32>) -> tensor<?x19xf32>
  return %y : tensor<?x19xf32>
}
