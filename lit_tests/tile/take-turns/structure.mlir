// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=take-turns" --run | FileCheck %s

// CHECK-LABEL: func.func @layer(
// CHECK:         scf.forall (%{{[^,]*}}) in (%{{[^,]*}}) {
// CHECK:           scf.for
// CHECK:             memref.atomic_rmw addi
// CHECK:             scf.while
// CHECK:               gemmc.plan
// CHECK:               memref.atomic_rmw addi
!a = tensor<?x24x32xf32>
!b = tensor<?x32x16xf32>
!c = tensor<?x24x16xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.batch_matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
