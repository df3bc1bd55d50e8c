// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=branch-on-rows" --run | FileCheck %s

// Each branch has the whole GEMM, with sums of its own and one instance.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     linalg
// CHECK:         %[[FEW:.*]] = arith.cmpi ule, %{{.*}}, %c{{[0-9]+}}
// CHECK:         scf.if %[[FEW]] {
// CHECK:           %[[SUMS:.*]] = memref.alloc
// CHECK:           linalg.fill {{.*}} outs(%[[SUMS]]
// CHECK:           gemmc.instances = [{most = {{[0-9]+}} : i64, name = "{{[^"]*}}"}]}
// CHECK:           ins(%[[SUMS]], {{.*}}gemmc.epilogue
// CHECK:         } else {
// CHECK:           gemmc.instances = [{name = "{{[^"]*}}"}]}
!a = tensor<?x256xf16>
!b = tensor<512x256xf16>
!c = tensor<?x512xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
