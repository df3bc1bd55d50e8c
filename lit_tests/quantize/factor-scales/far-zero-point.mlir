// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=factor-scales" --run \
// RUN:   | FileCheck %s

// The bound on an s32 sum assumes a zero point among the codes, so these activations stay dequantized.
// CHECK: "gemmc.gemm"(%{{[0-9]+}}, %arg2,
// CHECK: }) {accumulator = "f32", activations = "f32", encoding = {codes = "s8"}, {{.*}} : (tensor<?x24xf32>, tensor<5x24xi8>,
func.func @f(%p: tensor<?x24xi8>, %sa: f32, %q: tensor<5x24xi8> {gemmc.role = "constant"},
             %sw: tensor<5x1xf32> {gemmc.role = "constant"}, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %za = arith.constant 1000 : i32
  %c0 = arith.constant 0 : index
  %m = tensor.dim %p, %c0 : tensor<?x24xi8>
  %x_empty = tensor.empty(%m) : tensor<?x24xf32>
  %x = linalg.map ins(%p : tensor<?x24xi8>) outs(%x_empty : tensor<?x24xf32>) (%code: i8, %out: f32) {
    %wide = arith.extui %code : i8 to i32
    %centred = arith.subi %wide, %za : i32
    %real = arith.sitofp %centred : i32 to f32
    %value = arith.mulf %real, %sa : f32
    linalg.yield %value : f32
  }
  %w_empty = tensor.empty() : tensor<5x24xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, 0)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<5x24xi8>, tensor<5x1xf32>) outs(%w_empty : tensor<5x24xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %real = arith.sitofp %code : i8 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<5x24xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x24xf32>, tensor<5x24xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}
