// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=fuse" --decompose --run \
// RUN:   | FileCheck %s --check-prefixes=CHECK,PLAIN
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=bufferize" --decompose --run \
// RUN:   | FileCheck %s --check-prefixes=CHECK,PACKED
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=tile-registers" --decompose --run \
// RUN:   | FileCheck %s --check-prefix=TILED

// A GEMM becomes a sum for each block of K, then the rescale, then the epilogue.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     "gemmc.gemm"
// PLAIN:         linalg.generic {{.*}}"reduction"{{.*}} tensor<16x96xi8>) outs(%{{.*}} : tensor<3x?x16xf32>)
// PACKED:        linalg.generic {{.*}}"reduction"{{.*}} memref<1x12x16x1xi32>) outs(%{{.*}} : memref<3x?x16xf32>)
// CHECK:           arith.mulf
// CHECK:         linalg.generic {{.*}}"reduction"{{.*}}<3x?x16xf32>,
// CHECK:           math.fma
// CHECK:         linalg.generic {{.*}} iterator_types = ["parallel", "parallel"]
// CHECK:           arith.addf
// CHECK-NOT:     "gemmc.gemm"

// Few rows rescale in the micro-kernel. Many decode a panel, and multiply that.
// TILED-LABEL: func.func private @gemm_
// TILED-NOT:     "gemmc.
// TILED:         linalg.generic {{.*}}"reduction"{{.*}} memref<1x12x16x1xi32>) outs
// TILED-NOT:     "gemmc.
// TILED:         linalg.generic {{.*}} outs(%[[WIDE:[^ ]*]] : memref<1x96x16x1xf32>)
// TILED-NOT:     "gemmc.
// TILED:         linalg.generic {{.*}}"reduction"{{.*}} ins(%{{[^,]*}}, %[[WIDE]] :
// TILED-NOT:     "gemmc.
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
