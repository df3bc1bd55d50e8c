// RUN: not gemmc-opt %s --gemmc-pipeline="target=gfx942 until=bufferize" --outline-kernels 2>&1 | FileCheck %s

// CHECK: error: {{.*}} is in no kernel; run map-threads first
!a = tensor<8x32xf16>
!b = tensor<8x32xf16>
!c = tensor<8x8xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
