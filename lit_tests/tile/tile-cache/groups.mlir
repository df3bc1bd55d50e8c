// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-cache" --run \
// RUN:   | FileCheck %s

// Kc is rounded up to whole groups, and the rescale goes with its GEMM.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         linalg.fill {{.*}} outs(%[[SUMS:[^ ]*]] :
// CHECK-NEXT:    scf.for %{{.*}} = %c0 to %c96 step %c32
// CHECK:           "gemmc.gemm"({{.*}}, %[[SUMS]]) (
// CHECK:             math.fma
// CHECK:           }) {accumulates, {{.*}} block = 32
// CHECK-NEXT:    }
// CHECK-NEXT:    linalg.generic {{.*}} ins(%[[SUMS]],
module attributes {"gemmc.tile-cache" = {kc = 20}} {
func.func @f(%x: tensor<?x96xf32>, %q: tensor<16x96xi8> {gemmc.role = "constant"},
             %sw: tensor<16x3xf32> {gemmc.role = "constant"}, %c: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %w_empty = tensor.empty() : tensor<16x96xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 32)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<16x96xi8>, tensor<16x3xf32>) outs(%w_empty : tensor<16x96xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %low = arith.trunci %code : i8 to i4
    %real = arith.sitofp %low : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<16x96xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x96xf32>, tensor<16x96xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
}
