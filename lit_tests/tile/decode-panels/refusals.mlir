// RUN: gemmc-opt %s --normalize-contractions --bufferize --decode-panels --verify-diagnostics

func.func @f(%a: tensor<4x8xi8>, %b: tensor<8x16xi8>, %c: tensor<4x16xi32>) -> tensor<4x16xi32> {
  // expected-error @below {{has no instruction yet; run select-instruction first}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xi8>, tensor<8x16xi8>) outs(%c : tensor<4x16xi32>) -> tensor<4x16xi32>
  return %y : tensor<4x16xi32>
}
