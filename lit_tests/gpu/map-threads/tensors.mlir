// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=fuse" --map-threads --verify-diagnostics

func.func @f(%x: tensor<8xf16>) -> tensor<8xf16> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = math.tanh %x : tensor<8xf16>
  return %y : tensor<8xf16>
}
