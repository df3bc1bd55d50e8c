// RUN: gemmc-opt %s --gemmc-pipeline=target=gfx942 | FileCheck %s --check-prefix=AMD
// RUN: gemmc-opt %s --gemmc-pipeline=target=sm_80 --emit=asm | FileCheck %s --check-prefix=PTX
// RUN: gemmc-opt %s --gemmc-pipeline=target=opencl --emit=llvm | FileCheck %s --check-prefix=OPENCL
// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 emulate=true" --run | FileCheck %s --check-prefix=EMULATED

// AMD: llvm.func @layer(
// AMD: module @kernels
// AMD: llvm.mlir.global internal @[[KERNEL:gemm_[0-9a-f]+_0]]_shared() {{.*}}addr_space = 3
// AMD: llvm.func amdgpu_kernelcc @[[KERNEL]](%arg0: !llvm.ptr<1>, %arg1: i64, %arg2: !llvm.ptr<1>, %arg3: i64,
// AMD: rocdl.workitem.id.x range <i32, 0, 256>
// AMD: rocdl.s.barrier
// AMD: rocdl.mfma.f32.16x16x16f16

// PTX: .target sm_80
// PTX: .extern .shared .align 1024 .b8 shared_memory[];
// PTX: .visible .entry gemm_{{[0-9a-f]+}}_0(
// PTX: .reqntid 128
// PTX: mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32

// Shared memory is the last argument, and f16 is only bits.
// OPENCL-NOT: half
// OPENCL:     define spir_kernel void @gemm_{{[0-9a-f]+}}_0({{.*}}, ptr addrspace(3) %{{[0-9]+}})
// OPENCL:     call spir_func void @_Z7barrierj(i32 1)
// OPENCL-NOT: half

// EMULATED: llvm.func @layer(
// EMULATED: func.func @gemm_{{[0-9a-f]+}}_0(
// EMULATED: nvgpu.mma.sync
!a = tensor<2x128xf16>
!b = tensor<64x128xf16>
!c = tensor<2x64xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
