// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=fuse" | gemmc-opt --run | FileCheck %s --check-prefix=GEMM
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-cache" | gemmc-opt | FileCheck %s --check-prefix=GEMM
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-registers" | gemmc-opt \
// RUN:   | FileCheck %s --check-prefix=TILED

// What the passes print is read back and accepted: on tensors, on memrefs, and once it is tiled.
// GEMM:  "gemmc.gemm"
// TILED: "gemmc.micro_kernel"
// TILED: "gemmc.decode"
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
