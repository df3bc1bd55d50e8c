// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=decode-panels" --lower-decode 2>&1 \
// RUN:   | FileCheck %s

// CHECK: error: 'linalg.contract' is on tensors; run bufferize first
module attributes {"gemmc.decode-panels" = {"from-rows" = 10}} {
func.func @f(%x: tensor<?x16xf32>, %q: tensor<16x16xi8> {gemmc.role = "constant"},
             %sw: tensor<16x1xf32> {gemmc.role = "constant"}, %c: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %w_empty = tensor.empty() : tensor<16x16xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, 0)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<16x16xi8>, tensor<16x1xf32>) outs(%w_empty : tensor<16x16xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %real = arith.sitofp %code : i8 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<16x16xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x16xf32>, tensor<16x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
}
