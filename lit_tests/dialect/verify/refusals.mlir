// The gemmc.gemm below is sound. Each edit gives a copy of it one fault.
// RUN: gemmc-opt %s -o %t.sound
// RUN: rm -f %t

// RUN: sed 's/i32: 1, 1, 1/i32: 2, 0, 1/' %s >> %t
// CHECK: error: 'gemmc.gemm' must have the operands (lhs, rhs, {{.*}}) and the regions (decode, rescale, epilogue)
// RUN: sed 's/}, {}, {/}, {/' %s >> %t
// CHECK: error: 'gemmc.gemm' must have the operands
// RUN: sed 's/loops =/other =/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs the attribute 'loops'
// RUN: sed 's/mk,nk/mk,mk/' %s >> %t
// CHECK: error: 'gemmc.gemm' is malformed: its loops must be an einsum such as 'mk,nk->mn' or 'amk,akn->amn', not 'mk,mk->mn'
// RUN: sed 's/s8/s7/' %s >> %t
// CHECK: error: 'gemmc.gemm' is malformed: {{.*}}s7
// RUN: sed 's/!x = memref/!x = tensor/' %s >> %t
// CHECK: error: 'gemmc.gemm' must have tensors and results, or memrefs and no result
// RUN: sed 's/4, 0, 1>/4, 1, 0>/' %s >> %t
// CHECK: error: 'gemmc.gemm' must have outputs and, on tensors, a result of the same type for each
// RUN: sed 's/3, 4, 0/2, 5, 0/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs a size for each loop, and sums whose last axis is N
// RUN: sed 's/nk->mn/nk->nm/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs a size for each loop, and sums whose last axis is N
// RUN: sed 's/!at = index/!at = i32/' %s >> %t
// CHECK: error: 'gemmc.gemm' must have sizes and a place that are indices
// RUN: sed 's/4x32xf32/5x32xf32/' %s >> %t
// CHECK: error: 'gemmc.gemm' has activations of memref<5x32xf32>, where its sizes call for 4x32
// RUN: sed 's/mk,nk/mk,kn/' %s >> %t
// CHECK: error: 'gemmc.gemm' has weights of memref<16x32xi8>, where its sizes call for 32x16
// RUN: sed 's/"s8"/"s8", layout = [16, 4, 0]/' %s >> %t
// CHECK: error: 'gemmc.gemm' has weights of memref<16x32xi8>, where its sizes call for ?x?x16x4
// RUN: sed 's/s8/f16/' %s >> %t
// CHECK: error: 'gemmc.gemm' has weights of i8, which do not hold f16
// RUN: sed 's/4x32xf32/4x32xf16/' %s >> %t
// CHECK: error: 'gemmc.gemm' must have activations that hold their format, and sum in f32 or s32
// RUN: sed 's/accumulator = "f32"/accumulator = "f16"/' %s >> %t
// CHECK: error: 'gemmc.gemm' must have activations that hold their format, and sum in f32 or s32
// RUN: sed 's/(m, n, b)/(n, b)/' %s >> %t
// CHECK: error: 'gemmc.gemm' has the map (d0, d1) -> (d0, d1), which does not lead from 3 loops to memref<16x1xf32>
// RUN: sed 's/block = 32/block = 0/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs a block with a decode or a rescale, one of those with parameters, and never both
// RUN: sed 's/16x1xf32/16x1xf16/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs its decode to be one block that takes (f32, f16)
// RUN: sed 's/(%weight) : (f32)/(%m) : (index)/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs its decode to yield (a float)
// RUN: sed 's/"(%x, .* ({/&}, {/; s/}, {}, {/}, {/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs its rescale to be one block that takes (f32, f32, f32)
// RUN: sed 's/%old: f32/%old: f16/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs its epilogue to be one block that takes (index, index, f32, f32)
// RUN: sed 's/(%acc) : (f32)/(%row) : (index)/' %s >> %t
// CHECK: error: 'gemmc.gemm' needs its epilogue to yield (f32)
// RUN: sed 's/4x16xf32/64xf32/' %s >> %t
// CHECK: error: 'gemmc.gemm' must write matrices and, with no epilogue, only one, of the type of its sums
// RUN: sed 's/block = 32/&, transient = [1]/' %s >> %t
// CHECK: error: 'gemmc.gemm' has a transient output that it does not have

// RUN: not gemmc-opt %t --split-input-file 2>&1 | FileCheck %s

!x = memref<4x32xf32>
!w = memref<16x32xi8>
!d = memref<16x1xf32>
!y = memref<4x16xf32>
!at = index
func.func @f(%x: !x, %w: !w, %d: !d, %y: !y, %at: !at) {
  %m = arith.constant 4 : index
  %n = arith.constant 16 : index
  %k = arith.constant 32 : index
  "gemmc.gemm"(%x, %w, %d, %m, %n, %k, %n, %at, %at, %at, %y) ({
  ^decode(%code: f32, %d0: f32):
    %weight = arith.mulf %code, %d0 : f32
    "gemmc.yield"(%weight) : (f32) -> ()
  }, {}, {
  ^epilogue(%row: index, %column: index, %acc: f32, %old: f32):
    "gemmc.yield"(%acc) : (f32) -> ()
  }) {accumulator = "f32", activations = "f32", encoding = {codes = "s8"}, loops = "mk,nk->mn", block = 32,
      maps = [affine_map<(m, n, b) -> (n, b)>], operandSegmentSizes = array<i32: 1, 1, 1, 0, 3, 4, 0, 1>}
      : (!x, !w, !d, index, index, index, index, !at, !at, !at, !y) -> ()
  return
}

// -----
