// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pack-weights" --lower-pack --verify-diagnostics

func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x16xf32> {gemmc.role = "constant"}, %c: tensor<4x16xf32>)
    -> tensor<4x16xf32> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
