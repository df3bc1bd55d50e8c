// RUN: not gemmc-opt %s --lower-contraction 2>&1 | FileCheck %s --check-prefix=TENSORS
// RUN: not gemmc-opt %s --bufferize --lower-contraction 2>&1 | FileCheck %s --check-prefix=UNPACKED
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pack-weights" --bufferize --lower-contraction 2>&1 \
// RUN:   | FileCheck %s --check-prefix=UNTILED

// TENSORS:  error: 'linalg.matmul' is on tensors; run bufferize first
// UNPACKED: error: 'linalg.matmul' has no packed weights
// UNTILED:  error: 'linalg.matmul' is larger than its register tile; run tile-registers first
func.func @f(%a: tensor<40x8xf32>, %b: tensor<8x16xf32>, %c: tensor<40x16xf32>)
    -> tensor<40x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<40x8xf32>, tensor<8x16xf32>) outs(%c : tensor<40x16xf32>) -> tensor<40x16xf32>
  return %y : tensor<40x16xf32>
}
