// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=group-gemms" --split-input-file --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-cache" --split-input-file --run \
// RUN:   | FileCheck %s --check-prefix=TILED

// Gate and up, and a third of another width.
// CHECK-LABEL: func.func @layer(
// CHECK:         ins(%arg0, %arg1 {{.*}}gemmc.group = 0
// CHECK:         %[[GATE:.*]] = linalg.generic {{.*}}gemmc.epilogue
// CHECK:         ins(%arg0, %arg2 {{.*}}gemmc.group = 0
// CHECK:         linalg.generic {{.*}} %[[GATE]]{{.*}}gemmc.epilogue
// CHECK:         ins(%arg0, %arg3 {{.*}}gemmc.group = 0

// One parallel loop, with two results: the gate's is a block that never leaves its thread.
// TILED-LABEL:   func.func @layer(
// TILED:           %{{.*}}:2 = scf.forall
// TILED-COUNT-3:     gemmc.group = 0
// TILED-NOT:       scf.forall (
!x = tensor<16x256xf32>
!w = tensor<256x64xf32>
!y = tensor<16x64xf32>
func.func @f(%x: !x, %gate: !w {gemmc.role = "constant"}, %up: !w {gemmc.role = "constant"}, %w: tensor<256x5xf32>)
    -> (!y, tensor<16x5xf32>) {
  %zeros = arith.constant dense<0.0> : !y
  %a = linalg.matmul ins(%x, %gate : !x, !w) outs(%zeros : !y) -> !y
  %t = math.tanh %a : !y
  %b = linalg.matmul ins(%x, %up : !x, !w) outs(%zeros : !y) -> !y
  %y = arith.mulf %t, %b : !y
  %few = arith.constant dense<0.0> : tensor<16x5xf32>
  %z = linalg.matmul ins(%x, %w : !x, tensor<256x5xf32>) outs(%few : tensor<16x5xf32>) -> tensor<16x5xf32>
  return %y, %z : !y, tensor<16x5xf32>
}

// -----

// The second needs all of the first, as its weights.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     gemmc.group
!t = tensor<8x8xf32>
func.func @f(%x: !t, %w: !t) -> !t {
  %zeros = arith.constant dense<0.0> : !t
  %a = linalg.matmul ins(%x, %w : !t, !t) outs(%zeros : !t) -> !t
  %b = linalg.matmul ins(%x, %a : !t, !t) outs(%zeros : !t) -> !t
  return %b : !t
}
