// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=1 until=choose-winograd" --run --split-input-file | FileCheck %s

// K has 16 products for each channel, in place of 9 taps.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[ROWS:.*]] = linalg.generic {{.*}} : tensor<?x256xf32>) {{.*}}gemmc.windows = {{.*}} winograd = 1
// CHECK:         linalg.generic {{.*}}"reduction"]} ins(%[[ROWS]], %{{.*}} : tensor<?x256xf32>, tensor<24x256xf32>)
func.func @f(%x: tensor<2x?x9x16xf32>, %w: tensor<24x3x3x16xf32> {gemmc.role = "constant"}, %c: tensor<2x?x9x24xf32>)
    -> tensor<2x?x9x24xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<2x?x9x16xf32> to tensor<2x?x11x16xf32>
  %y = linalg.conv_2d_nhwc_fhwc ins(%padded, %w : tensor<2x?x11x16xf32>, tensor<24x3x3x16xf32>)
      outs(%c : tensor<2x?x9x24xf32>) -> tensor<2x?x9x24xf32>
  return %y : tensor<2x?x9x24xf32>
}

// -----

// Weights that a call brings would have their sums made at each call.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     winograd
func.func @f(%x: tensor<2x?x9x16xf32>, %w: tensor<24x3x3x16xf32>, %c: tensor<2x?x9x24xf32>)
    -> tensor<2x?x9x24xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<2x?x9x16xf32> to tensor<2x?x11x16xf32>
  %y = linalg.conv_2d_nhwc_fhwc ins(%padded, %w : tensor<2x?x11x16xf32>, tensor<24x3x3x16xf32>)
      outs(%c : tensor<2x?x9x24xf32>) -> tensor<2x?x9x24xf32>
  return %y : tensor<2x?x9x24xf32>
}

// -----

// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     winograd
func.func @f(%x: tensor<2x?x9x8xf32>, %w: tensor<24x3x3x8xf32> {gemmc.role = "constant"}, %c: tensor<2x?x9x24xf32>)
    -> tensor<2x?x9x24xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<2x?x9x8xf32> to tensor<2x?x11x8xf32>
  %y = linalg.conv_2d_nhwc_fhwc ins(%padded, %w : tensor<2x?x11x8xf32>, tensor<24x3x3x8xf32>)
      outs(%c : tensor<2x?x9x24xf32>) -> tensor<2x?x9x24xf32>
  return %y : tensor<2x?x9x24xf32>
}
