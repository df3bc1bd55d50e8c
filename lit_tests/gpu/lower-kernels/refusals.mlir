// RUN: not gemmc-opt %s --gemmc-pipeline="target=sm_80 until=plan-workspace" --lower-kernels 2>&1 | FileCheck %s
// RUN: not gemmc-opt %s --gemmc-pipeline=target=sm_80 --run 2>&1 | FileCheck %s --check-prefix=LOWERED

// CHECK: error: the module has no @kernels; run outline-kernels first
// LOWERED: error: --run cannot emulate kernels that are in the LLVM dialect; give the target emulate=true
!a = tensor<8x32xf16>
!b = tensor<8x32xf16>
!c = tensor<8x8xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
