// RUN: not gemmc-opt %s --gemmc-pipeline="target=amx threads=1 until=tile-threads" --tile-registers --lower-amx 2>&1 \
// RUN:   | FileCheck %s --check-prefix=UNPADDED
// RUN: not gemmc-opt %s --gemmc-pipeline="target=amx threads=1 until=tile-registers" --lower-contraction 2>&1 \
// RUN:   | FileCheck %s --check-prefix=VECTORS
// RUN: not gemmc-opt %s --gemmc-pipeline="target=amx threads=1" --set-target="target=avx2" --emit=asm 2>&1 \
// RUN:   | FileCheck %s --check-prefix=ABSENT

// UNPADDED: error: 'linalg.matmul' has activations with no room for whole tiles; run split-few-rows first
// VECTORS:  error: 'linalg.matmul' is planned for tdpbf16ps; run lower-amx first
// ABSENT:   error: {{.*}} calls llvm.x86.tile{{.*}}, which the target does not have
func.func @f(%a: tensor<9x64xbf16>, %b: tensor<64x32xbf16> {gemmc.role = "constant"}, %c: tensor<9x32xf32>)
    -> tensor<9x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<9x64xbf16>, tensor<64x32xbf16>)
      outs(%c : tensor<9x32xf32>) -> tensor<9x32xf32>
  return %y : tensor<9x32xf32>
}
