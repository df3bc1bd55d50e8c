// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=lower-contraction" --run | FileCheck %s

// The two GEMMs share a micro-kernel, which fetches the weights that it is given as its fourth argument.
// CHECK:      func.func private @[[MICRO:gemm_[0-9a-f]+_micro0]](
// CHECK:        memref.prefetch %arg3{{.*}} read, locality<2>

// The gate fetches the panel of up that comes next, and up the gate's next one.
// CHECK:      func.func private @gemm_
// CHECK:        %[[GATE:.*]] = memref.subview %arg1
// CHECK:        %[[UP:.*]] = memref.subview %arg2
// CHECK:        %[[UPS:[^,]*]], %[[AT_UP:[^,]*]], {{.*}} = memref.extract_strided_metadata %[[UP]] :
// CHECK-NEXT:   %[[AHEAD:.*]] = memref.reinterpret_cast %[[UPS]] to offset: [%[[AT_UP]]], sizes: [640]
// CHECK:        call @[[MICRO]](%{{[^,]*}}, %[[GATE]], %{{[^,]*}}, %[[AHEAD]],
// CHECK:        math.tanh
// CHECK:        %[[GATES:[^,]*]], %[[AT_GATE:[^,]*]], {{.*}} = memref.extract_strided_metadata %[[GATE]] :
// CHECK-NEXT:   %[[NEXT:.*]] = arith.addi %c640, %[[AT_GATE]]
// CHECK-NEXT:   %[[ROUND:.*]] = memref.reinterpret_cast %[[GATES]] to offset: [%[[NEXT]]], sizes: [640]
// CHECK:        call @[[MICRO]](%{{[^,]*}}, %[[UP]], %{{[^,]*}}, %[[ROUND]],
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
