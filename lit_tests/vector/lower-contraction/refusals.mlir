// RUN: gemmc-opt %s --set-target="target=avx2" --lower-contraction --split-input-file --verify-diagnostics

func.func @unpacked(%a: memref<6x8xf32>, %b: memref<8x16xf32>, %c: memref<6x16xf32>, %k: index) {
  %m = arith.constant 6 : index
  // expected-error @below {{needs weights that are packed for vfmadd231ps.256, in panels of 16}}
  "gemmc.micro_kernel"(%a, %b, %c, %m, %k) ({}) {
    activations = "f32", encoding = {codes = "f32"},
    plan = {instruction = "vfmadd231ps.256", tile = [6, 16]}, operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 1, 0, 0>
  } : (memref<6x8xf32>, memref<8x16xf32>, memref<6x16xf32>, index, index) -> ()
  return
}

// -----

func.func @untiled(%a: memref<40x8xf32>, %b: memref<1x8x16x1xf32>, %c: memref<40x16xf32>, %k: index) {
  %m = arith.constant 40 : index
  // expected-error @below {{must be known to have at most the 6 rows of its register tile}}
  "gemmc.micro_kernel"(%a, %b, %c, %m, %k) ({}) {
    activations = "f32", encoding = {codes = "f32", layout = [16, 1, 0]},
    plan = {instruction = "vfmadd231ps.256", tile = [6, 16]}, operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 1, 0, 0>
  } : (memref<40x8xf32>, memref<1x8x16x1xf32>, memref<40x16xf32>, index, index) -> ()
  return
}

// -----

func.func @floats(%a: memref<1x8xf32>, %b: memref<1x8x16x1xf32>, %c: memref<1x16xf32>, %k: index) {
  %m = arith.constant 1 : index
  // expected-error @below {{has no blocks of codes that it can multiply as denormals}}
  "gemmc.micro_kernel"(%a, %b, %c, %m, %k) ({}) {
    activations = "f32", denormals, encoding = {codes = "f32", layout = [16, 1, 0]},
    plan = {instruction = "vfmadd231ps.256", tile = [6, 16]}, operandSegmentSizes = array<i32: 1, 1, 0, 1, 1, 1, 0, 0>
  } : (memref<1x8xf32>, memref<1x8x16x1xf32>, memref<1x16xf32>, index, index) -> ()
  return
}
