// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=decode-panels" --tile-cache="mc=8 nc=16 kc=2" --run \
// RUN:   | FileCheck %s

// A dynamic K that turns out to be one block has no loop. The first branch is for rows that read the weights in place.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         } else {
// CHECK:         scf.if
// CHECK-COUNT-2:   scf.for
// CHECK-NOT:       scf.for
// CHECK:           "gemmc.gemm"
// CHECK:         } else {
// CHECK-COUNT-3:   scf.for
// CHECK:           "gemmc.gemm"
!t = tensor<?x?xf32>
func.func @f(%a: !t, %b: !t, %c: !t) -> !t {
  %y = linalg.matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}
