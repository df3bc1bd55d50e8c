// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=lower-contraction" --run \
// RUN:   | FileCheck %s

// There is a loop for each height. The sums start at zero in registers, so the fill is gone.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     linalg.fill
// CHECK:         scf.index_switch
// CHECK-NEXT:    case 1 {
// One row has two sums, so it streams four steps of K into eight.
// CHECK:           %{{.*}}:8 = scf.for
// CHECK:         case 5 {
// CHECK:           %{{.*}}:10 = scf.for
// CHECK:         default {
// CHECK:           %{{.*}}:12 = scf.for
// CHECK:             vector.load {{.*}} vector<8xf32>
// CHECK:             vector.broadcast
// CHECK:             vector.fma
// CHECK:           vector.store
func.func @f(%a: tensor<?x9xf32>, %b: tensor<9x16xf32> {gemmc.role = "constant"}, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x9xf32>, tensor<9x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
