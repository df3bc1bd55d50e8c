// The gemmc.decode below is sound. Each edit gives a copy of it one fault.
// RUN: gemmc-opt %s -o %t.sound
// RUN: rm -f %t

// RUN: sed 's/encoding =/other =/' %s >> %t
// CHECK: error: 'gemmc.decode' needs the attribute 'encoding'
// RUN: sed 's/, layout = .16, 8, 1.//' %s >> %t
// CHECK: error: 'gemmc.decode' needs weights that are packed for vfmadd231ps.256, in panels of 16
// RUN: sed 's/x1xi32/x1xi8/' %s >> %t
// CHECK: error: 'gemmc.decode' has weights of i8, which do not hold packed s4
// RUN: sed 's/1x32x16x1/1x32x8x1/' %s >> %t
// CHECK: error: 'gemmc.decode' has result of memref<1x32x8x1xf32>, where its sizes call for 1x?x16x1
// RUN: sed 's/32x16x1xf32/32x16x1xf16/' %s >> %t
// CHECK: error: 'gemmc.decode' must write f32, and needs a block just if it has a decode
// RUN: sed 's/block = 32/block = 0/' %s >> %t
// CHECK: error: 'gemmc.decode' must write f32, and needs a block just if it has a decode
// RUN: sed 's/<16x1xf32/<16x1xf16/' %s >> %t
// CHECK: error: 'gemmc.decode' needs its decode to be one block that takes (f32, f16)
// RUN: sed 's/(%weight) : (f32)/() : ()/' %s >> %t
// CHECK: error: 'gemmc.decode' needs its decode to yield (f32)

// RUN: not gemmc-opt %t --split-input-file 2>&1 | FileCheck %s

!w = memref<1x4x16x1xi32>
!d = memref<16x1xf32>
!wide = memref<1x32x16x1xf32>
func.func @f(%w: !w, %d: !d, %wide: !wide) {
  "gemmc.decode"(%w, %d, %wide) ({
  ^decode(%code: f32, %d0: f32):
    %weight = arith.mulf %code, %d0 : f32
    "gemmc.yield"(%weight) : (f32) -> ()
  }) {encoding = {codes = "s4", layout = [16, 8, 1]}, block = 32, maps = [affine_map<(m, n, b) -> (n, b)>],
      plan = {instruction = "vfmadd231ps.256", tile = [6, 16]}, operandSegmentSizes = array<i32: 1, 1, 1>}
      : (!w, !d, !wide) -> ()
  return
}

// -----
