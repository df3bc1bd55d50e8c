// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=decode-weights" --split-input-file --run | FileCheck %s

// With groups, the weights are decoded to f16 from words of eight codes, within a range that the epilogue restores.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[WORDS:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<8x8xi32>)
// CHECK:         %[[W:.*]] = tensor.expand_shape %[[WORDS]]
// CHECK:         %[[SUMS:.*]] = "gemmc.gemm"(%arg0, %[[W]],
// CHECK-NOT:       arith.sitofp
// A scale of f32 is two of f16, so that the weight is rounded only by the last op.
// CHECK:           %[[REST:.*]] = arith.mulf %[[CODE:.*]], %{{.*}} : f16
// CHECK-NEXT:      %[[WEIGHT:.*]] = math.fma %[[CODE]], %{{.*}}, %[[REST]] : f16
// CHECK-NEXT:      "gemmc.yield"(%[[WEIGHT]])
// CHECK:         encoding = {codes = "s4", layout = [1, 8, 2]}
// CHECK-SAME:      (tensor<3x64xf16>, tensor<8x8x1x1xi32>, tensor<8x2xf32>, tensor<8x1xf32>, index,
// CHECK:         linalg.generic {{.*}} ins(%[[SUMS]], %{{.*}} : tensor<3x8xf32>, tensor<8x1xf32>)
#same = affine_map<(n, k) -> (n, k)>
func.func @f(%x: tensor<3x64xf16>, %q: tensor<64x8xi8> {gemmc.role = "constant"},
             %s: tensor<2x8xf32> {gemmc.role = "constant"}) -> tensor<3x8xf32> {
  %e = tensor.empty() : tensor<64x8xf32>
  %w = linalg.generic {indexing_maps = [#same, affine_map<(k, n) -> (k floordiv 32, n)>, #same], iterator_types = ["parallel", "parallel"]}
      ins(%q, %s : tensor<64x8xi8>, tensor<2x8xf32>) outs(%e : tensor<64x8xf32>) {
  ^bb0(%code: i8, %scale: f32, %_: f32):
    %nibble = arith.trunci %code : i8 to i4
    %real = arith.sitofp %nibble : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<64x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<3x8xf32>
  %y = linalg.matmul ins(%x, %w : tensor<3x64xf16>, tensor<64x8xf32>) outs(%zeros : tensor<3x8xf32>) -> tensor<3x8xf32>
  return %y : tensor<3x8xf32>
}

// -----

// A scale for each channel is not in the decode at all.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[SUMS:.*]] = "gemmc.gemm"(
// CHECK-NOT:       arith.mulf
// CHECK:           "gemmc.yield"(%{{.*}}) : (f16)
// CHECK:         encoding = {codes = "s4", layout = [1, 8, 2]}
// CHECK-SAME:      (tensor<3x64xf16>, tensor<8x8x1x1xi32>, index,
// CHECK:         linalg.generic {{.*}} ins(%[[SUMS]], %{{.*}} : tensor<3x8xf32>, tensor<8x1xf32>)
#same = affine_map<(n, k) -> (n, k)>
func.func @f(%x: tensor<3x64xf16>, %q: tensor<64x8xi8> {gemmc.role = "constant"},
             %s: tensor<1x8xf32> {gemmc.role = "constant"}) -> tensor<3x8xf32> {
  %e = tensor.empty() : tensor<64x8xf32>
  %w = linalg.generic {indexing_maps = [#same, affine_map<(k, n) -> (0, n)>, #same], iterator_types = ["parallel", "parallel"]}
      ins(%q, %s : tensor<64x8xi8>, tensor<1x8xf32>) outs(%e : tensor<64x8xf32>) {
  ^bb0(%code: i8, %scale: f32, %_: f32):
    %nibble = arith.trunci %code : i8 to i4
    %real = arith.sitofp %nibble : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<64x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<3x8xf32>
  %y = linalg.matmul ins(%x, %w : tensor<3x64xf16>, tensor<64x8xf32>) outs(%zeros : tensor<3x8xf32>) -> tensor<3x8xf32>
  return %y : tensor<3x8xf32>
}
