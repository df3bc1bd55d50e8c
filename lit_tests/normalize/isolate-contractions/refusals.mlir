// RUN: gemmc-opt %s --linalg-generalize-named-ops --isolate-contractions --verify-diagnostics

func.func @f(%x: memref<3x8xi8>, %w: memref<8x5xi8>, %c: memref<3x5xi32>, %p: i32) {
  // expected-error @below {{is on memrefs; this pass runs before bufferize}}
  linalg.quantized_matmul ins(%x, %w, %p, %p : memref<3x8xi8>, memref<8x5xi8>, i32, i32) outs(%c : memref<3x5xi32>)
  return
}
