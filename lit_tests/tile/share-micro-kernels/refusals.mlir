// RUN: gemmc-opt %s --share-micro-kernels --verify-diagnostics

// The pass refuses nothing of its own. A malformed micro-kernel does not reach it.
func.func @f(%x: memref<4x8xf32>) {
  // expected-error @below {{must have the operands (lhs, panel, parameters*, sums, height, depth, ahead*, wide*)}}
  "gemmc.micro_kernel"(%x) ({}) {operandSegmentSizes = array<i32: 1, 0, 0, 0, 0, 0, 0, 0>} : (memref<4x8xf32>) -> ()
  return
}
