// RUN: gemmc-opt %s --generalize --vectorize --split-input-file --verify-diagnostics

!t = memref<9x9xf32>
func.func @f(%x: !t, %y: !t) {
  // expected-error @below {{does not walk all its operands along their rows; run fuse first}}
  linalg.transpose ins(%x : !t) outs(%y : !t) permutation = [1, 0]
  return
}

// -----

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = math.tanh %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
