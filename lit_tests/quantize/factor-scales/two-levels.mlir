// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=factor-scales" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pack-weights" --run | FileCheck %s --check-prefix=PACKED

// Both levels of the scale reach the rescale as they are stored. Two blocks share each three words of codes.
// CHECK: "gemmc.gemm"(%arg0, %arg1, %arg2, %arg3,
// CHECK: ^bb0(%{{.*}}: f32, %{{.*}}: f16, %{{.*}}: i8, %{{.*}}: f32):
// CHECK: block = 16 : i64, encoding = {codes = "s3"}
// PACKED: encoding = {codes = "s3", layout = [16, 32, 1]}
// PACKED-SAME: tensor<1x4x48x1xi32>
func.func @f(%x: tensor<?x128xf32>, %q: tensor<16x128xi8> {gemmc.role = "constant"},
             %coarse: tensor<16x2xf16> {gemmc.role = "constant"}, %fine: tensor<16x8xi8> {gemmc.role = "constant"},
             %c: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %w_empty = tensor.empty() : tensor<16x128xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 64)>,
                                        affine_map<(n, k) -> (n, k floordiv 16)>, affine_map<(n, k) -> (n, k)>],
                       iterator_types = ["parallel", "parallel"]}
      ins(%q, %coarse, %fine : tensor<16x128xi8>, tensor<16x2xf16>, tensor<16x8xi8>) outs(%w_empty : tensor<16x128xf32>) {
  ^bb0(%code: i8, %half: f16, %byte: i8, %out: f32):
    %low = arith.trunci %code : i8 to i3
    %real = arith.sitofp %low : i3 to f32
    %first = arith.extf %half : f16 to f32
    %second = arith.sitofp %byte : i8 to f32
    %scale = arith.mulf %first, %second : f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<16x128xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x128xf32>, tensor<16x128xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
