// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=1 until=gather-windows" --run --split-input-file | FileCheck %s

// The padding becomes part of the gather, and a call must give an image that holds a window.
// CHECK-LABEL: func.func @layer(
// CHECK-SAME:    gemmc.floors = {{\[}}["d0", 1, "a padded axis"]]
// CHECK-NOT:     tensor.pad
// CHECK:         %[[ROWS:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<?x72xf32>) {{.*}}gemmc.windows = {groups = 1 : i64, slides = {{\[}}[3, 1, 1, 1, 1], [3, 2, 1, 1, 0]]
// CHECK:         linalg.generic {{.*}}"reduction"]} ins(%[[ROWS]], %{{.*}} : tensor<?x72xf32>, tensor<16x72xf32>)
func.func @f(%x: tensor<2x?x6x8xf32>, %w: tensor<16x3x3x8xf32>, %c: tensor<2x?x3x16xf32>) -> tensor<2x?x3x16xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 0, 0] {
  ^bb0(%n: index, %h: index, %v: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<2x?x6x8xf32> to tensor<2x?x7x8xf32>
  %y = linalg.conv_2d_nhwc_fhwc {strides = dense<[1, 2]> : tensor<2xi64>}
      ins(%padded, %w : tensor<2x?x7x8xf32>, tensor<16x3x3x8xf32>) outs(%c : tensor<2x?x3x16xf32>) -> tensor<2x?x3x16xf32>
  return %y : tensor<2x?x3x16xf32>
}

// -----

// With one pixel in a window, nothing is gathered.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     gemmc.windows
// CHECK:         ins(%{{.*}}, %{{.*}} : tensor<?x8xf32>, tensor<4x8xf32>)
func.func @f(%x: tensor<?x5x8xf32>, %w: tensor<1x8x4xf32>, %c: tensor<?x5x4xf32>) -> tensor<?x5x4xf32> {
  %y = linalg.conv_1d_nwc_wcf ins(%x, %w : tensor<?x5x8xf32>, tensor<1x8x4xf32>)
      outs(%c : tensor<?x5x4xf32>) -> tensor<?x5x4xf32>
  return %y : tensor<?x5x4xf32>
}

// -----

// Groups are a batch. An image with its channels first is transposed.
// CHECK-LABEL: func.func @layer(
// CHECK:         outs(%{{.*}} : tensor<5x5x2x3xf32>)
// CHECK:         gemmc.windows = {groups = 2 : i64, slides = {{\[}}[2, 1, 2, 0, 0], [2, 1, 2, 0, 0]]
// CHECK:         ins(%{{.*}}, %{{.*}} : tensor<2x9x12xf32>, tensor<2x4x12xf32>) outs(%{{.*}} : tensor<9x2x4xf32>)
func.func @f(%x: tensor<1x2x3x5x5xf32>, %w: tensor<2x4x3x2x2xf32>, %c: tensor<1x2x4x3x3xf32>) -> tensor<1x2x4x3x3xf32> {
  %y = linalg.conv_2d_ngchw_gfchw {dilations = dense<2> : tensor<2xi64>}
      ins(%x, %w : tensor<1x2x3x5x5xf32>, tensor<2x4x3x2x2xf32>) outs(%c : tensor<1x2x4x3x3xf32>) -> tensor<1x2x4x3x3xf32>
  return %y : tensor<1x2x4x3x3xf32>
}
