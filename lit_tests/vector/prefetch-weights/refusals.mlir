// RUN: gemmc-opt %s --prefetch-weights --verify-diagnostics

func.func @f(%n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  // expected-error @below {{is marked as a micro-kernel's loop, but does not load packed weights}}
  scf.for %k = %c0 to %n step %c1 {
  } {gemmc.k_steps = 1}
  return
}
