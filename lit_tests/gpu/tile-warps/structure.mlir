// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_64x64x32_2x2x1_32x32x16_padmk_v8x8x8_compv3_intrawave_shuffle_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --run | FileCheck %s --check-prefix=AMD
// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_64x64x32_2x2x1_16x16x16_padmk_v8x8x8_compv4_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --run | FileCheck %s --check-prefix=NVIDIA
// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=fuse" \
// RUN:   --select-instances=instance=f16_rc_8x64x128_1x4x1_8x16x32_padmk_v8x8x8_compv3_streamed_direct_split1 \
// RUN:   --hoist-constants --bufferize --tile-blocks --tile-warps --run | FileCheck %s --check-prefix=FEW

// AMD:         gpu.launch
// AMD:           memref.view {{.*}} to memref<1x64x32xf16, #gpu.address_space<workgroup>>
// AMD:           scf.for {{.*}} -> (vector<16xf32>) {
// AMD:             vector.load {{.*}}alignment = 16{{.*}} vector<8xf16>
// AMD:             {gemmc.phase = "fetch"}
// AMD:             arith.select
// AMD:             arith.xori
// AMD:             {gemmc.phase = "commit"}
// AMD:             gpu.barrier
// AMD:             {gemmc.phase = "read"}
// AMD-COUNT-2:     amdgpu.mfma 32x32x8
// AMD:             {gemmc.phase = "multiply"}
// AMD:             gpu.barrier
// AMD:           gemmc.tiles
// The shuffle: the sums go through shared memory, and come back eight to a thread.
// AMD:           memref.view {{.*}} to memref<1x64x64xf32, #gpu.address_space<workgroup>>
// AMD:           gpu.barrier
// AMD-COUNT-4:   vector.store {{.*}} vector<4xf32>
// AMD:           gpu.barrier
// AMD:           vector.store {{.*}}strided{{.*}} vector<8xf32>
// AMD:         gemmc.frame = {shared = 16384 : i64, threads = 256 : i64}

// NVIDIA:         memref<2x64x32xf16, #gpu.address_space<workgroup>>
// NVIDIA-COUNT-4: nvgpu.device_async_copy {{.*}}, 8, %{{.*}}bypassL1
// NVIDIA:         nvvm.cp.async.wait.group 0
// NVIDIA-NEXT:    gpu.barrier
// NVIDIA-COUNT-4: nvgpu.ldmatrix
// NVIDIA-COUNT-8: nvgpu.mma.sync
// NVIDIA:         gemmc.tiles
// NVIDIA-NOT:     gpu.barrier
// NVIDIA:         vector.store {{.*}} vector<2xf32>

// Only A has a tile.
// FEW:     memref.view {{.*}} to memref<1x8x128xf16
// FEW-NOT: memref.view
// FEW:     {gemmc.phase = "stream"}
// FEW:     nvgpu.mma.sync
!a = tensor<70x72xf16>
!b = tensor<64x72xf16>
!c = tensor<70x64xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
