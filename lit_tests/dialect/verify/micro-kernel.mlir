// The gemmc.micro_kernel below is sound. Each edit gives a copy of it one fault.
// RUN: gemmc-opt %s -o %t.sound
// RUN: rm -f %t

// RUN: sed 's/plan =/other =/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' needs the attribute 'plan'
// RUN: sed 's/vfmadd231ps/unknown/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' is malformed
// RUN: sed 's/constant 4/constant 5/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' must be known to have at most the 4 rows of its register tile
// RUN: sed 's/%m, %k/%any, %k/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' must be known to have at most the 4 rows of its register tile
// RUN: sed 's/4x32xf32/4x32xf16/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' needs activations of f32
// RUN: sed 's/4x32xf32/4x31xf32/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' has activations of memref<4x31xf32>, where its sizes call for 4x32
// RUN: sed 's/4x16xf32/4x8xf32/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' has sums of memref<4x8xf32>, where its sizes call for 4x16
// RUN: sed 's/16, 1, 0/8, 1, 0/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' needs weights that are packed for vfmadd231ps.256, in panels of 16
// RUN: sed 's/1x32x16x1/2x32x16x1/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' has weights of memref<2x32x16x1xi8>, where its sizes call for 1x?x16x1
// RUN: sed 's/s8/f16/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' has weights of i8, which do not hold packed f16
// RUN: sed 's/(m, n, b)/(n, b)/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' has the map (d0, d1) -> (d0, d1), which does not lead from 3 loops to memref<16x1xf32>
// RUN: sed 's/block = 32/block = 0/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' needs a block just if it has a rescale, and three operands or none for what lies ahead
// RUN: sed 's/%k)/%k, %k)/; s/1, 0, 0>/1, 1, 0>/; s/index, index/&, index/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' needs a block just if it has a rescale, and three operands or none for what lies ahead
// RUN: sed 's/%k)/%k, %w)/; s/0, 0>/0, 1>/; s/index, index/&, !w/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' can keep only one panel, of the f32 that it has decoded in vector registers
// RUN: sed 's/%k)/%k, %y)/; s/0, 0>/0, 1>/; s/index, index/&, !y/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' has decoded weights of memref<4x16xf32>, where its sizes call for 1x?x16x1
// RUN: sed 's/block = 32/&, only_columns = 12/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' cannot multiply only 12 of its 16 columns with vfmadd231ps.256
// RUN: sed 's/4x16xf32/4x16xi32/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' has sums of i32, which vfmadd231ps.256 does not give
// RUN: sed 's/16x1xf32/16x1xf16/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' needs its rescale to be one block that takes (f32, f16, f32)
// RUN: sed 's/(%next) : (f32)/(%m) : (index)/' %s >> %t
// CHECK: error: 'gemmc.micro_kernel' needs its rescale to yield (f32)

// RUN: not gemmc-opt %t --split-input-file 2>&1 | FileCheck %s

!x = memref<4x32xf32>
!w = memref<1x32x16x1xi8>
!d = memref<16x1xf32>
!y = memref<4x16xf32>
func.func @f(%x: !x, %w: !w, %d: !d, %y: !y, %any: index) {
  %m = arith.constant 4 : index
  %k = arith.constant 32 : index
  "gemmc.micro_kernel"(%x, %w, %d, %y, %m, %k) ({
  ^rescale(%block: f32, %d0: f32, %acc: f32):
    %next = math.fma %block, %d0, %acc : f32
    "gemmc.yield"(%next) : (f32) -> ()
  }) {activations = "f32", encoding = {codes = "s8", layout = [16, 1, 0]}, block = 32,
      plan = {instruction = "vfmadd231ps.256", tile = [4, 16]}, maps = [affine_map<(m, n, b) -> (n, b)>],
      operandSegmentSizes = array<i32: 1, 1, 1, 1, 1, 1, 0, 0>} : (!x, !w, !d, !y, index, index) -> ()
  return
}

// -----
