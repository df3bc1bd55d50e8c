// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 emulate=true until=pass-destinations" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2" --run -o /dev/null

// A running total is written over itself, and its square straight into the sequence. Neither is copied.
// CHECK-LABEL: func.func @layer(
// CHECK:         scf.for %[[T:.*]] = {{.*}} iter_args(%[[TOTAL:.*]] = %{{.*}}, %[[ALL:.*]] = %{{.*}}) ->
// CHECK:           %[[NEXT:.*]] = linalg.generic {{.*}} outs(%[[TOTAL]] :
// CHECK:           %[[PART:.*]] = tensor.extract_slice %[[ALL]][%[[T]], 0, 0]
// CHECK:           linalg.generic {{.*}} ins(%[[NEXT]] {{.*}} outs(%[[PART]] :
// CHECK-NOT:       tensor.insert_slice {{.*}} into %[[TOTAL]]
// CHECK:           scf.yield
func.func @f(%x: tensor<5x3x16xf32>, %start: tensor<3x16xf32>) -> (tensor<3x16xf32>, tensor<5x3x16xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c5 = arith.constant 5 : index
  %empty = tensor.empty() : tensor<5x3x16xf32>
  %last:2 = scf.for %t = %c0 to %c5 step %c1 iter_args(%total = %start, %all = %empty)
      -> (tensor<3x16xf32>, tensor<5x3x16xf32>) {
    %now = tensor.extract_slice %x[%t, 0, 0] [1, 3, 16] [1, 1, 1] : tensor<5x3x16xf32> to tensor<3x16xf32>
    %next = arith.addf %total, %now : tensor<3x16xf32>
    %square = arith.mulf %next, %next : tensor<3x16xf32>
    %more = tensor.insert_slice %square into %all[%t, 0, 0] [1, 3, 16] [1, 1, 1] : tensor<3x16xf32> into tensor<5x3x16xf32>
    scf.yield %next, %more : tensor<3x16xf32>, tensor<5x3x16xf32>
  }
  return %last#0, %last#1 : tensor<3x16xf32>, tensor<5x3x16xf32>
}
