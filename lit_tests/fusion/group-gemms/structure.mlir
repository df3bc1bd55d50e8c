// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=group-gemms" --split-input-file --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-cache" --split-input-file --run \
// RUN:   | FileCheck %s --check-prefix=TILED

// Gate and up, and a third of another width. Only up reads the gate's result, so that is transient.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[GATE:.*]] = "gemmc.gemm"(%arg0, %arg1,
// CHECK:         }) {{.*}} gemmc.group = 0 {{.*}} transient = [0]
// CHECK-NEXT:    "gemmc.gemm"(%arg0, %arg2, %[[GATE]],
// CHECK:         }) {{.*}} gemmc.group = 0
// CHECK-NOT:     transient
// CHECK:         "gemmc.gemm"(%arg0, %arg3,
// CHECK:         }) {{.*}} gemmc.group = 0
// CHECK-NOT:     transient

// One parallel loop. The gate's result is a block that never leaves its thread.
// TILED-LABEL: func.func private @gemm_
// TILED-NOT:     memref.alloc
// TILED:         scf.forall
// TILED:           %[[GATE:.*]] = memref.alloc() : memref<16x16xf32>
// TILED:           "gemmc.gemm"({{.*}}, %[[GATE]]) (
// TILED-NOT:       scf.forall
// TILED:           "gemmc.gemm"(%{{[^,]*}}, %{{[^,]*}}, %[[GATE]],
// TILED-NOT:       scf.forall
// TILED:           "gemmc.gemm"
// TILED-NOT:     scf.forall
// TILED:       func.func @layer(
// TILED-NEXT:    call @gemm_{{.*}} {gemmc.gemms = [0, 1, 2]}
// TILED-NEXT:    return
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
