// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-threads" --run | FileCheck %s

// A thread claims each task from a counter: its own first, and then its neighbours'.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.forall (%{{[^,]*}}) in (%{{[^,]*}}) {
// CHECK:           scf.for
// CHECK:             memref.atomic_rmw addi
// CHECK:             scf.while
// CHECK:               "gemmc.gemm"
// CHECK:               memref.atomic_rmw addi
!a = tensor<?x24x32xf32>
!b = tensor<?x32x16xf32>
!c = tensor<?x24x16xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.batch_matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
