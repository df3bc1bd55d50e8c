// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=fuse" --factor-scales --verify-diagnostics

func.func @f(%a: tensor<2x8xi8>, %b: tensor<8x4xi8>, %c: tensor<2x4xi32>) -> tensor<2x4xi32> {
  // expected-error @below {{is not as normalize-contractions leaves it; run that just before}}
  %y = linalg.matmul ins(%a, %b : tensor<2x8xi8>, tensor<8x4xi8>) outs(%c : tensor<2x4xi32>) -> tensor<2x4xi32>
  return %y : tensor<2x4xi32>
}
