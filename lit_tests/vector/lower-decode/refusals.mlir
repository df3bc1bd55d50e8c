// RUN: gemmc-opt %s --set-target="target=avx2" --lower-decode --verify-diagnostics

func.func @unpacked(%codes: memref<16x16xi8>, %wide: memref<1x16x16x1xf32>) {
  // expected-error @below {{needs weights that are packed for vfmadd231ps.256, in panels of 16}}
  "gemmc.decode"(%codes, %wide) ({}) {
    encoding = {codes = "s8"}, plan = {instruction = "vfmadd231ps.256", tile = [6, 16]},
    operandSegmentSizes = array<i32: 1, 0, 1>
  } : (memref<16x16xi8>, memref<1x16x16x1xf32>) -> ()
  return
}
