// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=1 until=expand-depthwise" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 emulate=true until=tile-rows" \
// RUN:   --tile-transposes --lower-transpose --vectorize --run \
// RUN:   | FileCheck %s --check-prefix=VECTORS

// The loop down the kernel skips the taps in the padding. The loop across it has none to skip.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     tensor.pad
// CHECK:         linalg.generic {{.*}}["parallel", "parallel"]} outs(%{{.*}} : tensor<?x40xf32>)
// CHECK:           %[[FIRST:.*]] = index.minu %{{.*}}, %c3
// CHECK:           %[[STOP:.*]] = index.minu %{{.*}}, %c3
// CHECK:           scf.for %{{.*}} = %[[FIRST]] to %[[STOP]]
// CHECK:             scf.for %{{.*}} = %c0 to %c2
// CHECK:               math.fma
// CHECK-NOT:     "reduction"

// Four vectors of channels at once, and then the fifth.
// VECTORS: math.fma {{.*}} : vector<32xf32>
// VECTORS: math.fma {{.*}} : vector<8xf32>
func.func @f(%x: tensor<?x5x4x40xf32>, %w: tensor<3x2x40xf32>, %c: tensor<?x5x3x40xf32>) -> tensor<?x5x3x40xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 1, 0, 0] high[0, 1, 0, 0] {
  ^bb0(%n: index, %h: index, %v: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<?x5x4x40xf32> to tensor<?x7x4x40xf32>
  %y = linalg.depthwise_conv_2d_nhwc_hwc ins(%padded, %w : tensor<?x7x4x40xf32>, tensor<3x2x40xf32>)
      outs(%c : tensor<?x5x3x40xf32>) -> tensor<?x5x3x40xf32>
  return %y : tensor<?x5x3x40xf32>
}
