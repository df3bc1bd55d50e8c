// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=1 until=expand-depthwise" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 emulate=true until=tile-rows" \
// RUN:   --tile-transposes --lower-transpose --vectorize --run \
// RUN:   | FileCheck %s --check-prefix=VECTORS

// The scale moves to the weights. Each tap reads a code and takes the zero point from it.
// CHECK-LABEL: func.func @layer(
// CHECK:         arith.mulf
// CHECK:         scf.for
// CHECK:           tensor.extract {{.*}} : tensor<{{.*}}xi8>
// CHECK:           arith.subf
// CHECK:           math.fma

// Four vectors of channels do not fit, so a window by itself takes two at once.
// VECTORS: math.fma {{.*}} : vector<16xf32>
#each = affine_map<(n, o, c) -> (n, o, c)>
func.func @f(%codes: tensor<2x7x16xi8>, %w: tensor<3x16xf32>, %c: tensor<2x5x16xf32>) -> tensor<2x5x16xf32> {
  %empty = tensor.empty() : tensor<2x7x16xf32>
  %x = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%codes : tensor<2x7x16xi8>) outs(%empty : tensor<2x7x16xf32>) {
  ^bb0(%code: i8, %out: f32):
    %zero_point = arith.constant 3 : i32
    %scale = arith.constant 0.25 : f32
    %wide = arith.extsi %code : i8 to i32
    %centred = arith.subi %wide, %zero_point : i32
    %real = arith.sitofp %centred : i32 to f32
    %scaled = arith.mulf %real, %scale : f32
    linalg.yield %scaled : f32
  } -> tensor<2x7x16xf32>
  %y = linalg.depthwise_conv_1d_nwc_wc ins(%x, %w : tensor<2x7x16xf32>, tensor<3x16xf32>)
      outs(%c : tensor<2x5x16xf32>) -> tensor<2x5x16xf32>
  return %y : tensor<2x5x16xf32>
}
