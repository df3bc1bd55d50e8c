// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=join-groups" --run | FileCheck %s
// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 until=fuse" --join-groups 2>&1 | FileCheck %s --check-prefix=LATE

// LATE: error: {{.*}} is fused already; this pass runs between factor-scales and fuse

// Two groups of three filters fit in eight lanes.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[ROWS:.*]] = linalg.generic {{.*}} : tensor<2x?x90xi8>) {{.*}}gemmc.windows = {groups = 2
// CHECK:         arith.select
// CHECK:         "gemmc.gemm"(%[[ROWS]],
// CHECK:         tensor<2x6x90xi8>
func.func @f(%x: tensor<1x?x7x4x5xi8>, %w: tensor<4x3x3x3x5xi8> {gemmc.role = "constant"}, %c: tensor<1x?x5x4x3xi32>)
    -> tensor<1x?x5x4x3xi32> {
  %y = linalg.conv_2d_nhwgc_gfhwc ins(%x, %w : tensor<1x?x7x4x5xi8>, tensor<4x3x3x3x5xi8>)
      outs(%c : tensor<1x?x5x4x3xi32>) -> tensor<1x?x5x4x3xi32>
  return %y : tensor<1x?x5x4x3xi32>
}
