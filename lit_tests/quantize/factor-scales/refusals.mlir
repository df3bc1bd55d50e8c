// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=factor-scales" --verify-diagnostics

func.func @f(%a: tensor<1x131072xi8>, %b: tensor<131072x4xi8>, %c: tensor<1x4xi32>) -> tensor<1x4xi32> {
  // expected-error @below {{could overflow s32; at most 131071 fit}}
  %y = linalg.matmul ins(%a, %b : tensor<1x131072xi8>, tensor<131072x4xi8>) outs(%c : tensor<1x4xi32>) -> tensor<1x4xi32>
  return %y : tensor<1x4xi32>
}
