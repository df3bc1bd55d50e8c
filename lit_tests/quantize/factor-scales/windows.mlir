// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 emulate=true until=factor-scales" --run | FileCheck %s

// The windows are of the image's codes. Their padding, the last input of the gather, is the zero point.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[ROWS:.*]] = linalg.generic {{.*}} : tensor<?x6x4xi8>, index, index, index, tensor<1x1xi8>) {{.*}}gemmc.windows
// CHECK:         "gemmc.gemm"(%[[ROWS]],
// CHECK:         }) {{.*}} : (tensor<?x12xi8>, tensor<8x12xi8>, {{.*}}) -> tensor<?x8xi32>
func.func @f(%p: tensor<?x6x4xi8>, %q: tensor<8x3x4xi8>, %c: tensor<?x6x8xf32>) -> tensor<?x6x8xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %p, %c0 : tensor<?x6x4xi8>
  %buffer = tensor.empty(%n) : tensor<?x6x4xf32>
  %x = linalg.map ins(%p : tensor<?x6x4xi8>) outs(%buffer : tensor<?x6x4xf32>) (%code: i8, %unused: f32) {
    %zero_point = arith.constant 5 : i32
    %scale = arith.constant 0.25 : f32
    %wide = arith.extsi %code : i8 to i32
    %centred = arith.subi %wide, %zero_point : i32
    %real = arith.sitofp %centred : i32 to f32
    %scaled = arith.mulf %real, %scale : f32
    linalg.yield %scaled : f32
  }
  %w = arith.sitofp %q : tensor<8x3x4xi8> to tensor<8x3x4xf32>
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 1, 0] high[0, 1, 0] {
  ^bb0(%b: index, %v: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<?x6x4xf32> to tensor<?x8x4xf32>
  %y = linalg.generic {
      indexing_maps = [affine_map<(n, o, f, t, c) -> (n, o + t, c)>, affine_map<(n, o, f, t, c) -> (f, t, c)>,
                       affine_map<(n, o, f, t, c) -> (n, o, f)>],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%padded, %w : tensor<?x8x4xf32>, tensor<8x3x4xf32>) outs(%c : tensor<?x6x8xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %term = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> tensor<?x6x8xf32>
  return %y : tensor<?x6x8xf32>
}
