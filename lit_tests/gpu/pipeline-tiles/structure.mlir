// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_64x64x32_2x2x1_32x32x16_nopad_v8x8x8_compv3_intrawave_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --pipeline-tiles --run | FileCheck %s --check-prefix=V3
// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_64x64x32_2x2x1_32x32x16_nopad_v8x8x8_compv4_intrawave_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --pipeline-tiles --run | FileCheck %s --check-prefix=V4
// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_64x64x32_2x2x1_32x32x16_nopad_v8x8x8_mem3_intrawave_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --pipeline-tiles --run | FileCheck %s --check-prefix=MEM
// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_64x64x32_2x2x1_16x16x16_nopad_v8x8x8_mem3_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --pipeline-tiles --run | FileCheck %s --check-prefix=ASYNC

// K has 8 tiles. CompV3 holds a whole tile's operands, so the next is written while they are multiplied.
// V3: {gemmc.phase = "fetch"}
// V3: {gemmc.phase = "commit"}
// V3: {gemmc.phase = "fetch"}
// V3: gpu.barrier
// V3: {gemmc.phase = "read"}
// V3: scf.for {{.*}} = %c0 to %c7 step %c1
// V3: gpu.barrier
// V3: {gemmc.phase = "commit"}
// V3: {gemmc.phase = "fetch"}
// V3: {gemmc.phase = "multiply"}
// V3: gpu.barrier
// V3: {gemmc.phase = "read"}
// V3: gemmc.hot
// V3-NOT: gpu.barrier
// V3: {gemmc.phase = "multiply"}

// With two buffers, one barrier is enough.
// V4: scf.for {{.*}} = %c0 to %c7 step %c1
// V4: gpu.barrier
// V4: {gemmc.phase = "read"}
// V4: {gemmc.phase = "commit"}
// V4: {gemmc.phase = "fetch"}
// V4: {gemmc.phase = "multiply"}
// V4-NOT: gpu.barrier
// V4: gemmc.hot

// Three tiles of each operand are on their way. Two rounds of three leave a tail of two, which fetches nothing.
// MEM-COUNT-6: {gemmc.phase = "fetch"}
// MEM: scf.for {{.*}} = %c0 to %c6 step %c3
// MEM-COUNT-6: gpu.barrier
// MEM: gemmc.hot
// MEM-NOT: "fetch"
// MEM-COUNT-3: gpu.barrier
// MEM-NOT: gpu.barrier

// On NVIDIA the stages are in shared memory, and the loop waits for all but the newest.
// ASYNC-COUNT-2: nvvm.cp.async.commit.group
// ASYNC: scf.for {{.*}} = %c0 to %c7 step %c1
// ASYNC-NEXT: nvvm.cp.async.wait.group 1
// ASYNC-NEXT: gpu.barrier
// ASYNC: {gemmc.phase = "copy"}
// ASYNC: nvvm.cp.async.commit.group
// ASYNC: {gemmc.phase = "read"}
// ASYNC: {gemmc.phase = "multiply"}
// ASYNC: gemmc.hot
// ASYNC: nvvm.cp.async.wait.group 0
!a = tensor<64x256xf16>
!b = tensor<64x256xf16>
!c = tensor<64x64xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
