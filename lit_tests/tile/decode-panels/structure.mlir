// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=decode-panels" --run --split-input-file \
// RUN:   | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-registers" --run --split-input-file \
// RUN:   | FileCheck %s --check-prefix=TILED

// A panel of f32 takes in the scales.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         index.minu %{{.*}}, %c9
// CHECK:         "gemmc.gemm"
// CHECK-NOT:     panels
// CHECK:         scales_weights
// CHECK-NEXT:  } else {
// CHECK-NEXT:    "gemmc.gemm"
// CHECK:         panels = {codes = "f32", layout = [16, 1, 0]}
// CHECK-NOT:     scales_weights

// TILED-LABEL: func.func private @gemm_
// TILED-NOT:     "gemmc.decode"
// TILED:         "gemmc.micro_kernel"
// TILED:           math.fma
// TILED:       } else {
// TILED:         %[[WIDE:.*]] = memref.alloc() : memref<1x64x16x1xf32>
// TILED-NEXT:    "gemmc.decode"(%arg1, %arg2, %[[WIDE]])
// TILED:           math.fma
// TILED:         (memref<1x8x16x1xi32>, memref<1x2x16x1xf32>, memref<1x64x16x1xf32>) -> ()
// TILED:         "gemmc.micro_kernel"(%{{[^,]*}}, %[[WIDE]],
// TILED-NEXT:    }) {activations = "f32", ahead_bits = 4 : i64, cached, encoding = {codes = "f32"
module attributes {"gemmc.decode-panels" = {"from-rows" = 10}} {
func.func @f(%x: tensor<?x64xf32>, %q: tensor<16x64xi8> {gemmc.role = "constant"},
             %sw: tensor<16x2xf32> {gemmc.role = "constant"}, %c: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %w_empty = tensor.empty() : tensor<16x64xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 32)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<16x64xi8>, tensor<16x2xf32>) outs(%w_empty : tensor<16x64xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %low = arith.trunci %code : i8 to i4
    %real = arith.sitofp %low : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<16x64xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x64xf32>, tensor<16x64xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
}

// -----

// Weights that are packed in the call already pass through a buffer.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     panels
// TILED-LABEL: func.func private @gemm_
// TILED-NOT:     memref<1x4x16x2xi16>
module attributes {"gemmc.decode-panels" = {"from-rows" = 10}} {
func.func @f(%a: tensor<12x8xi8>, %b: tensor<8x16xi8>, %c: tensor<12x16xi32>) -> tensor<12x16xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<12x8xi8>, tensor<8x16xi8>) outs(%c : tensor<12x16xi32>) -> tensor<12x16xi32>
  return %y : tensor<12x16xi32>
}
}
