// RUN: gemmc-opt %s --normalize-views --verify-diagnostics

func.func @f(%x: tensor<8xf32>, %step: index) -> tensor<2xf32> {
  // expected-error @below {{is no sum, product or quotient of the arguments' sizes}}
  %y = tensor.extract_slice %x[0] [2] [%step] : tensor<8xf32> to tensor<2xf32>
  return %y : tensor<2xf32>
}
