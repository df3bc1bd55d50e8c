// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=factor-scales" --mlir-print-local-scope --run --split-input-file \
// RUN:   | FileCheck %s

// Each group is summed apart, the last one short, and the rescale adds them.
// CHECK-LABEL: func.func @layer(
// CHECK:         "gemmc.gemm"(%arg0, %arg1, %arg2, %{{.*}}, %c5, %c40,
// CHECK-NEXT:    }, {
// CHECK-NEXT:    ^bb0(%[[SUM:.*]]: f32, %[[SCALE:.*]]: f32, %[[TOTAL:.*]]: f32):
// CHECK-NEXT:      math.fma %[[SUM]], %[[SCALE]], %[[TOTAL]]
// CHECK:         }) {{.*}} block = 16 : i64, encoding = {codes = "s4"}, {{.*}} maps = [affine_map<(d0, d1, d2) -> (d1, d2)>]
func.func @f(%x: tensor<?x40xf32>, %q: tensor<5x40xi8> {gemmc.role = "constant"},
             %sw: tensor<5x3xf32> {gemmc.role = "constant"}, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %w_empty = tensor.empty() : tensor<5x40xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 16)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<5x40xi8>, tensor<5x3xf32>) outs(%w_empty : tensor<5x40xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %low = arith.trunci %code : i8 to i4
    %real = arith.sitofp %low : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<5x40xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x40xf32>, tensor<5x40xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}

// -----

// Groups of 20 do not fill whole words, so both operands are padded to 24.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[X:.*]] = linalg.generic {{.*}} (d0, d1 + (d1 floordiv 20) * 4){{.*}} outs(%{{.*}} : tensor<?x48xf32>)
// CHECK:         %[[CODES:.*]] = linalg.generic {{.*}} (d0, d1 + (d1 floordiv 20) * 4){{.*}} outs(%{{.*}} : tensor<5x48xi8>)
// CHECK:         "gemmc.gemm"(%[[X]], %[[CODES]], %arg2,
// CHECK:         }) {{.*}} block = 24
func.func @f(%x: tensor<?x40xf32>, %q: tensor<5x40xi8> {gemmc.role = "constant"},
             %sw: tensor<5x2xf32> {gemmc.role = "constant"}, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %w_empty = tensor.empty() : tensor<5x40xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 20)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<5x40xi8>, tensor<5x2xf32>) outs(%w_empty : tensor<5x40xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %low = arith.trunci %code : i8 to i4
    %real = arith.sitofp %low : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<5x40xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x40xf32>, tensor<5x40xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}

// -----

// Signed nibbles become unsigned, and each block starts from -8 times the sum of its activations.
// CHECK-LABEL: func.func @layer(
// CHECK:         linalg.generic {{.*}} ins(%arg0 : tensor<?x64xi8>) outs(%{{.*}} : tensor<?x2xi32>)
// CHECK:         %[[STARTS:.*]] = linalg.generic
// CHECK:           arith.muli %{{.*}}, %c-8_i32
// CHECK:         %[[CODES:.*]] = linalg.generic {{.*}} ins(%arg2 :
// CHECK:           arith.xori
// CHECK:         "gemmc.gemm"(%arg0, %[[CODES]], %[[STARTS]], %arg3,
// CHECK:           arith.addi
// CHECK-NEXT:      arith.sitofp
// CHECK:         }) {accumulator = "s32", activations = "s8", block = 32 : i64, encoding = {codes = "u4"}
func.func @f(%p: tensor<?x64xi8>, %sa: f32, %q: tensor<5x64xi8> {gemmc.role = "constant"},
             %sw: tensor<5x2xf32> {gemmc.role = "constant"}, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %c0 = arith.constant 0 : index
  %m = tensor.dim %p, %c0 : tensor<?x64xi8>
  %x_empty = tensor.empty(%m) : tensor<?x64xf32>
  %x = linalg.map ins(%p : tensor<?x64xi8>) outs(%x_empty : tensor<?x64xf32>) (%code: i8, %out: f32) {
    %wide = arith.extsi %code : i8 to i32
    %real = arith.sitofp %wide : i32 to f32
    %value = arith.mulf %real, %sa : f32
    linalg.yield %value : f32
  }
  %w_empty = tensor.empty() : tensor<5x64xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 32)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<5x64xi8>, tensor<5x2xf32>) outs(%w_empty : tensor<5x64xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %low = arith.trunci %code : i8 to i4
    %real = arith.sitofp %low : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<5x64xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x64xf32>, tensor<5x64xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}

// -----

// A scale for every weight cannot leave the sum.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[WEIGHTS:.*]] = linalg.generic {{.*}} ins(%arg1, %arg2 :
// CHECK:         "gemmc.gemm"(%arg0, %[[WEIGHTS]],
// CHECK:         }) {accumulator = "f32", activations = "f32", encoding = {codes = "f32"}
func.func @f(%x: tensor<?x8xf32>, %q: tensor<5x8xi8> {gemmc.role = "constant"},
             %sw: tensor<5x8xf32> {gemmc.role = "constant"}, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %w_empty = tensor.empty() : tensor<5x8xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 1)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<5x8xi8>, tensor<5x8xf32>) outs(%w_empty : tensor<5x8xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %real = arith.sitofp %code : i8 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<5x8xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x8xf32>, tensor<5x8xf32>) outs(%c : tensor<?x5xf32>) -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}
