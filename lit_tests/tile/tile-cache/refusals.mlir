// RUN: gemmc-opt %s --tile-cache --split-input-file --verify-diagnostics

!t = tensor<2x4x4xf32>
func.func @batch(%a: !t, %b: !t, %c: !t) -> !t {
  // expected-error @below {{has a batch loop; run tile-threads first}}
  %y = linalg.batch_matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}

// -----

func.func @f(%a: memref<4x8xf32>, %b: memref<8x16xf32>, %c: memref<4x16xf32>) {
  // expected-error @below {{is on memrefs; this pass runs before bufferize}}
  linalg.matmul ins(%a, %b : memref<4x8xf32>, memref<8x16xf32>) outs(%c : memref<4x16xf32>)
  return
}
