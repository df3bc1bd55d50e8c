// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=tile-registers" --run | FileCheck %s

// The two levels of a scale are multiplied once for a decoded panel, and not in every row tile.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         %[[SCALES:.*]] = memref.alloc() : memref<1x4x16x1xf32>
// CHECK:         linalg.generic
// CHECK:           arith.extf
// CHECK:           arith.mulf
// CHECK:         "gemmc.decode"
// CHECK:         scf.for
// CHECK:           "gemmc.micro_kernel"({{.*}}%[[SCALES]],
// CHECK-NOT:         arith.extf
// CHECK-NOT:         arith.mulf
// CHECK:             gemmc.yield
#each = affine_map<(n, k) -> (n, k)>
func.func @f(%p: tensor<60x128xi8>, %sa: f32, %q: tensor<16x128xi8> {gemmc.role = "constant"},
             %d: tensor<16x2xf16> {gemmc.role = "constant"}, %sub: tensor<16x4xi8> {gemmc.role = "constant"},
             %c: tensor<60x16xf32>) -> tensor<60x16xf32> {
  %x_empty = tensor.empty() : tensor<60x128xf32>
  %x = linalg.map ins(%p : tensor<60x128xi8>) outs(%x_empty : tensor<60x128xf32>) (%code: i8, %out: f32) {
    %real = arith.sitofp %code : i8 to f32
    %value = arith.mulf %real, %sa : f32
    linalg.yield %value : f32
  }
  %w_empty = tensor.empty() : tensor<16x128xf32>
  %w = linalg.generic {indexing_maps = [#each, affine_map<(n, k) -> (n, k floordiv 64)>,
                                        affine_map<(n, k) -> (n, k floordiv 32)>, #each],
                       iterator_types = ["parallel", "parallel"]}
      ins(%q, %d, %sub : tensor<16x128xi8>, tensor<16x2xf16>, tensor<16x4xi8>) outs(%w_empty : tensor<16x128xf32>) {
  ^bb0(%code: i8, %coarse: f16, %fine: i8, %out: f32):
    %low = arith.trunci %code : i8 to i4
    %real = arith.sitofp %low : i4 to f32
    %first = arith.extf %coarse : f16 to f32
    %second = arith.uitofp %fine : i8 to f32
    %scale = arith.mulf %first, %second : f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<16x128xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<60x128xf32>, tensor<16x128xf32>) outs(%c : tensor<60x16xf32>) -> tensor<60x16xf32>
  return %y : tensor<60x16xf32>
}
