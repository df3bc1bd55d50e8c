// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=bufferize" --tile-cache --verify-diagnostics
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pass-destinations" --tile-cache 2>&1 | FileCheck %s

// CHECK: error: 'linalg.batch_matmul' is on tensors; run bufferize first
!t = tensor<2x4x4xf32>
func.func @batch(%a: !t, %b: !t, %c: !t) -> !t {
  // expected-error @below {{has a batch; run tile-threads first}}
  %y = linalg.batch_matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}
