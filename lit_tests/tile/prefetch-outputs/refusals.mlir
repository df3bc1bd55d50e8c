// RUN: gemmc-opt %s --prefetch-outputs --verify-diagnostics

func.func @f(%a: tensor<40x8xf32>, %b: tensor<8x16xf32>, %c: tensor<40x16xf32>) -> tensor<40x16xf32> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = linalg.matmul ins(%a, %b : tensor<40x8xf32>, tensor<8x16xf32>) outs(%c : tensor<40x16xf32>) -> tensor<40x16xf32>
  return %y : tensor<40x16xf32>
}
