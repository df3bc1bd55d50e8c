// RUN: gemmc-opt %s --tile-cache="mc=8 nc=16 kc=2" --run | FileCheck %s

// A dynamic K that turns out to be one block has no loop.
// CHECK:     scf.if
// CHECK-COUNT-2: scf.for
// CHECK-NOT:   scf.for
// CHECK:       linalg.matmul
// CHECK:     } else {
// CHECK-COUNT-3: scf.for
// CHECK:       linalg.matmul
!t = tensor<?x?xf32>
func.func @f(%a: !t, %b: !t, %c: !t) -> !t {
  %y = linalg.matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}
