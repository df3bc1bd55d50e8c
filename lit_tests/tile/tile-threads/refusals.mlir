// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pass-destinations" --tile-threads --verify-diagnostics
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=bufferize" --tile-threads="k=2" --tile-threads="k=2" \
// RUN:   2>&1 | FileCheck %s --check-prefix=TWICE
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=bufferize" --tile-threads="m=200 n=200" 2>&1 \
// RUN:   | FileCheck %s --check-prefix=MANY

// TWICE: error: 'linalg.matmul' has no epilogue, so it is a part of another GEMM, and its K cannot be sliced again
// MANY:  error: a grid of 200x200x1 threads is past the limit
func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>) -> tensor<4x16xf32> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
