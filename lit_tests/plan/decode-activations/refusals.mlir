// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=fuse" --decode-activations --verify-diagnostics

func.func @unplanned(%a: tensor<4x8xf16>, %b: tensor<8x16xf16>, %c: tensor<4x16xf32>)
    -> tensor<4x16xf32> {
  // expected-error @below {{run select-instruction first}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf16>, tensor<8x16xf16>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
