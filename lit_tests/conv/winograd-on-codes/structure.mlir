// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=winograd-on-codes" --run | FileCheck %s
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx512-vnni until=fuse" --winograd-on-codes 2>&1 \
// RUN:   | FileCheck %s --check-prefix=LATE

// LATE: error: {{.*}} is fused already; this pass runs between factor-scales and fuse

// CHECK-LABEL: func.func @layer(
// CHECK:         %[[ROWS:.*]] = linalg.generic {{.*}} : tensor<?x256xi16>) {{.*}}gemmc.windows = {{.*}} winograd = 1
// CHECK:         "gemmc.gemm"(%[[ROWS]],
// CHECK:         activations = "s16"
// CHECK:         arith.shrsi
func.func @f(%x: tensor<1x?x7x16xi8>, %w: tensor<24x3x3x16xi8> {gemmc.role = "constant"}, %c: tensor<1x?x5x24xi32>)
    -> tensor<1x?x5x24xi32> {
  %y = linalg.conv_2d_nhwc_fhwc ins(%x, %w : tensor<1x?x7x16xi8>, tensor<24x3x3x16xi8>)
      outs(%c : tensor<1x?x5x24xi32>) -> tensor<1x?x5x24xi32>
  return %y : tensor<1x?x5x24xi32>
}
