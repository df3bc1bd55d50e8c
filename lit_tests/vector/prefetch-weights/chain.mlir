// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=prefetch-weights" --run | FileCheck %s

// The gate fetches the panel of up that comes next, and up the gate's next one.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[GATE:.*]] = memref.subview %arg1
// CHECK:         %[[UP:.*]] = memref.subview %arg2
// CHECK:         %[[AHEAD:.*]] = memref.collapse_shape %[[UP]]
// CHECK:         memref.prefetch %[[AHEAD]]{{.*}} read, locality<2>
// CHECK:         math.tanh
// CHECK:         %[[ROUND:.*]] = memref.collapse_shape %[[GATE]]
// CHECK:         memref.prefetch %[[ROUND]]{{.*}} read, locality<2>
!x = tensor<18x40xf32>
!w = tensor<40x64xf32>
!y = tensor<18x64xf32>
func.func @f(%x: !x, %gate: !w {gemmc.role = "constant"}, %up: !w {gemmc.role = "constant"}) -> !y {
  %zeros = arith.constant dense<0.0> : !y
  %a = linalg.matmul ins(%x, %gate : !x, !w) outs(%zeros : !y) -> !y
  %t = math.tanh %a : !y
  %b = linalg.matmul ins(%x, %up : !x, !w) outs(%zeros : !y) -> !y
  %y = arith.mulf %t, %b : !y
  return %y : !y
}
