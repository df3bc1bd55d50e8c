// RUN: gemmc-opt %s --decompose --verify-diagnostics

// The pass refuses nothing of its own. A malformed GEMM does not reach it.
!t = memref<4x4xf32>
func.func @f(%x: !t) {
  // expected-error @below {{needs the attribute 'activations'}}
  "gemmc.gemm"(%x, %x, %x) ({}, {}, {}) {operandSegmentSizes = array<i32: 1, 1, 0, 0, 0, 0, 0, 1>} : (!t, !t, !t) -> ()
  return
}
