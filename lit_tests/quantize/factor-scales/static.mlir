// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=factor-scales" --run \
// RUN:   | FileCheck %s

// The zero point comes out through the weights' sums, and the two scales become one.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[SUMS:.*]] = "gemmc.gemm"(%arg0, %arg3,
// CHECK:         }) {accumulator = "s32", activations = "u8", encoding = {codes = "s8"}
// CHECK:         linalg.generic {{.*}} ins(%arg3 : tensor<5x24xi8>) outs(%{{.*}} : tensor<5x1xi32>)
// CHECK:         linalg.generic {{.*}} ins(%[[SUMS]]
// CHECK:           arith.subi
// CHECK-NEXT:      arith.sitofp
// CHECK-NEXT:      arith.mulf
// CHECK-NEXT:      linalg.yield
func.func @f(%p: tensor<?x24xi8>, %sa: f32, %za: i32, %q: tensor<5x24xi8> {gemmc.role = "constant"},
             %sw: tensor<5x1xf32> {gemmc.role = "constant"}, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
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
