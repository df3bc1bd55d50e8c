// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_128x128x32_2x2x1_32x32x16_nopad_v8x8x8_compv3_intrawave_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --pipeline-tiles --schedule-waves --run | FileCheck %s --check-prefix=INTRA
// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_64x64x32_2x2x1_32x32x16_nopad_v8x8x8_mem3_interwave_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --pipeline-tiles --schedule-waves --run | FileCheck %s --check-prefix=INTER

// Of 16 matrix instructions, 12 cover the four writes and loads, and the last four cover the reads.
// INTRA:      rocdl.sched.group.barrier ds_write, 1, 0
// INTRA-NEXT: rocdl.sched.group.barrier mfma_wmma, 1, 0
// INTRA-NEXT: rocdl.sched.group.barrier vmem_read, 1, 0
// INTRA-NEXT: rocdl.sched.group.barrier mfma_wmma, 2, 0
// INTRA-COUNT-4: rocdl.sched.group.barrier ds_read, 2, 0
// INTRA-NEXT: rocdl.sched.group.barrier mfma_wmma, 1, 0
// INTRA-NEXT: scf.yield

// INTER:      {gemmc.phase = "read"}
// INTER:      rocdl.s.setprio 1
// INTER:      amdgpu.mfma
// INTER:      {gemmc.phase = "multiply"}
// INTER-NEXT: rocdl.sched.barrier none
// INTER-NEXT: rocdl.s.setprio 0
!a = tensor<128x256xf16>
!b = tensor<128x256xf16>
!c = tensor<128x128xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
