// RUN: gemmc-opt %s --normalize-contractions --bufferize --tile-registers --verify-diagnostics
// RUN: not gemmc-opt %s --set-target="target=avx2" --normalize-contractions --select-instruction --bufferize \
// RUN:   --tile-registers 2>&1 | FileCheck %s --check-prefix=RAGGED
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 until=pack-weights" --bufferize --tile-registers 2>&1 \
// RUN:   | FileCheck %s --check-prefix=NARROW

// RAGGED: error: {{.*}} is not in whole panels that its instruction can decode; run pack-weights first
// NARROW: error: {{.*}} has activations that are not rows of f32; run decode-activations first
func.func @f(%a: tensor<4x8xf16>, %b: tensor<8x15xf16>, %c: tensor<4x15xf32>) -> tensor<4x15xf32> {
  // expected-error @below {{run select-instruction first}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf16>, tensor<8x15xf16>) outs(%c : tensor<4x15xf32>) -> tensor<4x15xf32>
  return %y : tensor<4x15xf32>
}
