// RUN: gemmc-opt %s --generalize --bufferize --group-rows --verify-diagnostics

func.func @f(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  // expected-error @below {{is on memrefs; this pass runs before bufferize}}
  %y = arith.negf %x : tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
