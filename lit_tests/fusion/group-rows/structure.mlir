// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=group-rows" --split-input-file --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=group-rows" --split-input-file \
// RUN:   | FileCheck %s --check-prefix=SERIAL

// A reduction, its fill and its reader are one group. The GEMM is told that the threads have just written its rows.
// CHECK-LABEL: func.func @layer(
// CHECK:         linalg.fill {gemmc.group = [[GROUP:[0-9]+]] :
// CHECK-NEXT:    linalg.generic {{.*}}"reduction"{{.*}} {gemmc.group = [[GROUP]] :
// CHECK:         %[[ROWS:.*]] = linalg.generic {{.*}} {gemmc.group = [[GROUP]] :
// CHECK:         "gemmc.gemm"(%[[ROWS]],
// CHECK:         }) {{.*}} fresh_rows

// SERIAL:     "gemmc.gemm"
// SERIAL-NOT: fresh_rows
!x = tensor<?x32xf32>
!sums = tensor<?x1xf32>
#each = affine_map<(m, k) -> (m, k)>
#row = affine_map<(m, k) -> (m, k floordiv 32)>
func.func @f(%x: !x, %empty: !sums, %w: tensor<32x32xf32>) -> !x {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !sums) -> !sums
  %sums = linalg.generic {indexing_maps = [#each, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : !x) outs(%zeros : !sums) {
  ^bb0(%item: f32, %total: f32):
    %next = arith.addf %total, %item : f32
    linalg.yield %next : f32
  } -> !sums
  %y = linalg.generic {indexing_maps = [#each, #row, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums : !x, !sums) outs(%x : !x) {
  ^bb0(%item: f32, %sum: f32, %out: f32):
    %less = arith.subf %item, %sum : f32
    linalg.yield %less : f32
  } -> !x
  %z = linalg.matmul ins(%y, %w : !x, tensor<32x32xf32>) outs(%x : !x) -> !x
  return %z : !x
}

// -----

// Ops that share no rows are a kernel each.
// CHECK-LABEL: func.func @layer(
// CHECK:         linalg.generic {{.*}} {gemmc.group = 1 :
// CHECK:         linalg.generic {{.*}} {gemmc.group = 2 :
func.func @f(%a: tensor<4x8xf32>, %b: tensor<6x8xf32>) -> (tensor<4x8xf32>, tensor<6x8xf32>) {
  %y = arith.negf %a : tensor<4x8xf32>
  %z = arith.negf %b : tensor<6x8xf32>
  return %y, %z : tensor<4x8xf32>, tensor<6x8xf32>
}
