// Upstream's notes and remarks can be expected too.
// RUN: gemmc-opt %s --split-input-file --verify-diagnostics --transform-interpreter

func.func @twice() {
  // expected-note @below {{previously defined here}}
  %x = arith.constant 0 : index
  // expected-error @below {{redefinition of SSA value '%x'}}
  %x = arith.constant 1 : index
  return
}

// -----

// expected-remark @below {{seen}}
module attributes {transform.with_named_sequence} {
  transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
    transform.debug.emit_remark_at %root, "seen" : !transform.any_op
    transform.yield
  }
}
