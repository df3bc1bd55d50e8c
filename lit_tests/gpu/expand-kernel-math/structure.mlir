// RUN: gemmc-opt %s --gemmc-pipeline="target=opencl until=expand-kernel-math" --run | FileCheck %s --check-prefix=OPENCL
// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=expand-kernel-math" --run | FileCheck %s --check-prefix=NVIDIA

// OPENCL:     gpu.launch
// OPENCL-NOT: {{math.tanh|arith.extf|arith.truncf}}
// OPENCL:     gpu.terminator

// NVIDIA:     arith.extf %{{.*}} : f16 to f32
// NVIDIA-NOT: math.tanh
// NVIDIA:     math.fma
// NVIDIA:     arith.truncf %{{.*}} : f32 to f16
!t = tensor<?x24xf16>
func.func @f(%x: !t) -> !t {
  %y = linalg.map { math.tanh } ins(%x : !t) outs(%x : !t)
  return %y : !t
}
