// RUN: not gemmc-opt %s --gemmc-pipeline="target=amx threads=1 until=fuse" --bufferize --split-few-rows 2>&1 \
// RUN:   | FileCheck %s

// CHECK: error: 'linalg.matmul' has no instruction yet; run select-instruction first
func.func @f(%a: tensor<8x40xbf16>, %b: tensor<40x32xbf16> {gemmc.role = "constant"}, %c: tensor<8x32xf32>)
    -> tensor<8x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<8x40xbf16>, tensor<40x32xbf16>)
      outs(%c : tensor<8x32xf32>) -> tensor<8x32xf32>
  return %y : tensor<8x32xf32>
}
