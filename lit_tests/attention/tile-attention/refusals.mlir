// RUN: not gemmc-opt %S/structure.mlir --gemmc-pipeline="target=avx2 until=recognize-attention" --tile-attention 2>&1 \
// RUN:   | FileCheck %s

// CHECK: error: 'linalg.batch_matmul' is on tensors; run bufferize first
