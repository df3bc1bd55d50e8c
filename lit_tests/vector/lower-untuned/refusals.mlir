// RUN: gemmc-opt %s --generalize --lower-untuned --verify-diagnostics

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = math.atan %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
