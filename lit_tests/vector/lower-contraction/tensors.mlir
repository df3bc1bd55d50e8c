// RUN: gemmc-opt %s --set-target="target=avx2" --lower-contraction --verify-diagnostics

func.func @f(%a: tensor<6x8xf32>, %b: tensor<1x8x16x1xf32>, %c: tensor<6x16xf32>, %k: index) {
  %m = arith.constant 6 : index
  // expected-error @below {{is on tensors; run bufferize first}}
  "gemmc.micro_kernel"(%a, %b, %c, %m, %k) ({}) {
    activations = "f32", encoding = {codes = "f32", layout = [16, 1, 0]},
    plan = {instruction = "vfmadd231ps.256", tile = [6, 16]}, operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 1, 0, 0>
  } : (tensor<6x8xf32>, tensor<1x8x16x1xf32>, tensor<6x16xf32>, index, index) -> ()
  return
}
