// RUN: not gemmc-opt %s --gemmc-pipeline="target=amx threads=2 until=plan-workspace" --outline-tiles 2>&1 | FileCheck %s

// CHECK: error: 'linalg.matmul' is inside a parallel loop; run outline-threads first
func.func @f(%a: tensor<40x128xbf16>, %b: tensor<128x256xbf16> {gemmc.role = "constant"}, %c: tensor<40x256xf32>)
    -> tensor<40x256xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<40x128xbf16>, tensor<128x256xbf16>)
      outs(%c : tensor<40x256xf32>) -> tensor<40x256xf32>
  return %y : tensor<40x256xf32>
}
