// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=split-row-classes" | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2" --run -o %t

// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.if
// CHECK:           choice = {threads = [1, 1, 2]}, {{.*}} tile = [8, 8]
// CHECK:         } else {
// CHECK:           scf.if
// CHECK-NOT:         choice
// CHECK:           } else {
// CHECK:             choice = {cache = [12, 16, 16], mr = 4 : i64}, {{.*}} tile = [4, 8]
module attributes {gemmc.tuned = {"0" = {instruction = "vfmadd231ps.256", tile = [8, 8], classes = [
    {rows = 1, threads = [1, 1, 2]}, {rows = 2}, {rows = 17, mr = 4, cache = [12, 16, 16]}]}}} {
func.func @f(%a: tensor<?x40xf32>, %b: tensor<40x32xf32> {gemmc.role = "constant"}, %c: tensor<?x32xf32>)
    -> tensor<?x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x40xf32>, tensor<40x32xf32>) outs(%c : tensor<?x32xf32>) -> tensor<?x32xf32>
  return %y : tensor<?x32xf32>
}
}
