// RUN: gemmc-opt %s --gemmc-pipeline="target=znver3 threads=1 until=stream-panels" --split-input-file | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=znver3 threads=1 until=lower-contraction" --run --split-input-file \
// RUN:   | FileCheck %s --check-prefix=LOWERED
// RUN: not gemmc-opt %s --gemmc-pipeline="target=znver3 until=fuse" --stream-panels --split-input-file 2>&1 \
// RUN:   | FileCheck %s --check-prefix=EARLY

// EARLY: error: {{.*}} is on tensors; run bufferize first

// Seven panels make runs of three, three and one. A turn is 16 of K, and more rows keep the GEMM.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.if
// CHECK:           scf.for %[[FIRST:.*]] = %c0 to %c48 step %c16
// CHECK-NEXT:        scf.for %{{.*}} = %c0 to %c300 step %c16
// CHECK:               scf.for %{{.*}} = %[[FIRST]] to %c112 step %c48
// CHECK:                 "gemmc.micro_kernel"
// CHECK-NEXT:            accumulates, {{.*}} in_turn, {{.*}} run_ahead = 1408
// CHECK:           linalg.generic
// CHECK:         } else {
// CHECK-NEXT:      "gemmc.gemm"

// LOWERED-LABEL: func.func private @gemm_
// LOWERED:         memref.prefetch
// LOWERED-NEXT:    vector.load
func.func @f(%a: tensor<?x300xf32>, %b: tensor<300x110xf32> {gemmc.role = "constant"}, %c: tensor<?x110xf32>)
    -> tensor<?x110xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x300xf32>, tensor<300x110xf32>) outs(%c : tensor<?x110xf32>) -> tensor<?x110xf32>
  return %y : tensor<?x110xf32>
}

// -----

// Small weights are not worth a second kernel.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     gemmc.micro_kernel
// CHECK:         "gemmc.gemm"
func.func @f(%a: tensor<1x42xf32>, %b: tensor<42x35xf32> {gemmc.role = "constant"}, %c: tensor<1x35xf32>)
    -> tensor<1x35xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<1x42xf32>, tensor<42x35xf32>) outs(%c : tensor<1x35xf32>) -> tensor<1x35xf32>
  return %y : tensor<1x35xf32>
}

// -----

// Unless runs are asked for. One row then needs no branch.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     scf.if
// CHECK:         scf.for %{{.*}} = %{{.*}} to %c48 step %c32
// CHECK:         in_turn
// CHECK-NOT:     "gemmc.gemm"
module attributes {"gemmc.stream-panels" = {runs = 2}} {
func.func @f(%a: tensor<1x42xf32>, %b: tensor<42x35xf32> {gemmc.role = "constant"}, %c: tensor<1x35xf32>)
    -> tensor<1x35xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<1x42xf32>, tensor<42x35xf32>) outs(%c : tensor<1x35xf32>) -> tensor<1x35xf32>
  return %y : tensor<1x35xf32>
}
}
