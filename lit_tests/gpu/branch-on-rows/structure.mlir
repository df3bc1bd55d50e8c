// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=branch-on-rows" --run | FileCheck %s

// Each branch has the whole GEMM, with its epilogue and one instance.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     gemmc.gemm
// CHECK:         %[[FEW:.*]] = arith.cmpi ule, %[[M:.*]], %c[[MOST:[0-9]+]]
// CHECK:         scf.if %[[FEW]] {
// CHECK-NEXT:      "gemmc.gemm"(%arg0, %arg1, %arg2, %[[M]], %c512, %c256,
// CHECK:             arith.addf
// CHECK:           instances = [{most = [[MOST]] : i64, name = "{{[^"]*}}"}]
// CHECK-NEXT:    } else {
// CHECK:           instances = [{name = "{{[^"]*}}"}]
// CHECK-NOT:     "gemmc.gemm"
!a = tensor<?x256xf16>
!b = tensor<512x256xf16>
!c = tensor<?x512xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
