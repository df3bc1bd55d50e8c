// RUN: gemmc-opt %s --take-turns --verify-diagnostics

func.func @f(%y: memref<4x4xf32>, %item: f32) {
  // expected-error @below {{must be two bufferized loops from 0 in steps of 1}}
  scf.forall (%i, %j) = (1, 0) to (4, 4) step (1, 2) {
    memref.store %item, %y[%i, %j] : memref<4x4xf32>
  }
  return
}
