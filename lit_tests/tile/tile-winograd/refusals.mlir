// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=bufferize" --tile-cache --lower-windows \
// RUN:   --verify-diagnostics

func.func @f(%x: tensor<2x?x9x16xf32>, %w: tensor<24x3x3x16xf32> {gemmc.role = "constant"}, %c: tensor<2x?x9x24xf32>)
    -> tensor<2x?x9x24xf32> {
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %v: index, %k: index):
    tensor.yield %zero : f32
  } : tensor<2x?x9x16xf32> to tensor<2x?x11x16xf32>
  // expected-error @below {{is in Winograd's form; run tile-winograd before the other tiling passes}}
  %y = linalg.conv_2d_nhwc_fhwc ins(%padded, %w : tensor<2x?x11x16xf32>, tensor<24x3x3x16xf32>)
      outs(%c : tensor<2x?x9x24xf32>) -> tensor<2x?x9x24xf32>
  return %y : tensor<2x?x9x24xf32>
}
