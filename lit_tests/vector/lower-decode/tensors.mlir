// RUN: gemmc-opt %s --set-target="target=avx2" --lower-decode --verify-diagnostics

func.func @f(%codes: tensor<1x16x16x1xi8>, %wide: tensor<1x16x16x1xf32>) {
  // expected-error @below {{is on tensors; run bufferize first}}
  "gemmc.decode"(%codes, %wide) ({}) {
    encoding = {codes = "s8", layout = [16, 1, 0]}, plan = {instruction = "vfmadd231ps.256", tile = [6, 16]},
    operandSegmentSizes = array<i32: 1, 0, 1>
  } : (tensor<1x16x16x1xi8>, tensor<1x16x16x1xf32>) -> ()
  return
}
