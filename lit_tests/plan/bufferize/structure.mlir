// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=bufferize" --split-input-file --run \
// RUN:   | FileCheck %s

// The GEMM writes the output itself, so there is no temporary and nothing is copied.
// CHECK-LABEL: func.func @layer(
// CHECK-SAME:      %arg3: memref<?x48xf32> {{.*}}gemmc.role = "output"{{.*}}) {
// CHECK-NOT:     memref.{{alloc|copy}}
// CHECK:         "gemmc.gemm"(%arg0, {{.*}}, %arg3) (
// CHECK:         }) {{.*}} -> ()
// CHECK-NEXT:    return
func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x48xf32> {gemmc.role = "constant"}, %c: tensor<?x48xf32>)
    -> tensor<?x48xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x48xf32>) outs(%c : tensor<?x48xf32>) -> tensor<?x48xf32>
  return %y : tensor<?x48xf32>
}

// -----

// A GEMM reads a row of activations for each panel, so it must not write over them, even at their last use.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[FIRST:.*]] = memref.alloc
// CHECK:         "gemmc.gemm"(%arg0, {{.*}}, %[[FIRST]]) (
// CHECK:         %[[SECOND:.*]] = memref.alloc
// CHECK:         "gemmc.gemm"(%[[FIRST]], {{.*}}, %[[SECOND]]) (
// CHECK:         "gemmc.gemm"(%[[SECOND]], {{.*}}, %arg2) (
!t = tensor<32x32xf32>
func.func @f(%x: !t, %w: !t) -> !t {
  %zeros = arith.constant dense<0.0> : !t
  %a = linalg.matmul ins(%x, %w : !t, !t) outs(%zeros : !t) -> !t
  %b = linalg.matmul ins(%a, %w : !t, !t) outs(%a : !t) -> !t
  %y = linalg.matmul ins(%b, %w : !t, !t) outs(%zeros : !t) -> !t
  return %y : !t
}
