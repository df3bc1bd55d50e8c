// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 emulate=true until=lower-windows" --run | FileCheck %s

// A block of rows is the only copy. Three taps of three channels are one run of 8 + 1, widened as it is copied.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     gemmc.windows
// CHECK:         %[[BLOCK:.*]] = memref.alloc(%{{.*}}) {{.*}}: memref<?x25xf32>
// CHECK:         scf.if
// CHECK:           %[[TAPS:.*]] = vector.load %arg0{{.*}} vector<8xf16>
// CHECK:           arith.extf %[[TAPS]]
// CHECK:           vector.load %arg0{{.*}} vector<1xf16>
// CHECK:         } else {
// CHECK:           scf.for %{{.*}} = %c0 to %c3
// CHECK:             scf.if
// CHECK:               vector.load %arg0{{.*}} vector<2xf16>
// CHECK:             } else {
// CHECK:               vector.broadcast
func.func @f(%x: tensor<?x10x3xf16>, %w: tensor<3x3x16xf16> {gemmc.role = "constant"}, %c: tensor<?x10x16xf32>)
    -> tensor<?x10x16xf32> {
  %zero = arith.constant 0.0 : f16
  %padded = tensor.pad %x low[0, 1, 0] high[0, 1, 0] {
  ^bb0(%n: index, %v: index, %k: index):
    tensor.yield %zero : f16
  } : tensor<?x10x3xf16> to tensor<?x12x3xf16>
  %y = linalg.conv_1d_nwc_wcf ins(%padded, %w : tensor<?x12x3xf16>, tensor<3x3x16xf16>)
      outs(%c : tensor<?x10x16xf32>) -> tensor<?x10x16xf32>
  return %y : tensor<?x10x16xf32>
}
