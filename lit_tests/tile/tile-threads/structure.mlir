// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-threads" --split-input-file --run \
// RUN:   | FileCheck %s

// Each thread takes half of N.
// CHECK-LABEL: func.func @layer(
// CHECK:         scf.forall (%[[THREAD:.*]]) in (2) shared_outs(%{{.*}} = %arg3)
// CHECK:           linalg.generic {{.*}} outs(%{{.*}} : tensor<8x256xf32>) {{.*}}gemmc.plan
// CHECK:           gemmc.epilogue
// CHECK:           tensor.parallel_insert_slice {{.*}} [8, 256]
func.func @f(%a: tensor<8x256xf32>, %b: tensor<256x512xf32> {gemmc.role = "constant"}, %c: tensor<8x512xf32>)
    -> tensor<8x512xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<8x256xf32>, tensor<256x512xf32>) outs(%c : tensor<8x512xf32>) -> tensor<8x512xf32>
  return %y : tensor<8x512xf32>
}

// -----

// One panel cannot occupy two threads unless there are rows enough, so few rows slice K.
// CHECK-LABEL: func.func @layer(
// CHECK:         scf.if
// CHECK:           scf.forall
// CHECK:             gemmc.epilogue
// CHECK:         } else {
// CHECK:           %[[SLICES:.*]] = scf.forall
// CHECK:             gemmc.plan
// CHECK-NOT:         gemmc.epilogue
// CHECK:           scf.forall
// CHECK:             scf.for
// CHECK:               tensor.extract_slice %[[SLICES]]
// CHECK:             gemmc.epilogue
func.func @f(%a: tensor<?x16384xf32>, %b: tensor<16384x16xf32> {gemmc.role = "constant"}, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x16384xf32>, tensor<16384x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// Too little work for a second thread.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     scf.forall
func.func @f(%a: tensor<1x64xf32>, %b: tensor<64x64xf32>, %c: tensor<1x64xf32>)
    -> tensor<1x64xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<1x64xf32>, tensor<64x64xf32>) outs(%c : tensor<1x64xf32>) -> tensor<1x64xf32>
  return %y : tensor<1x64xf32>
}

// -----

// Each thread takes three whole products of the batch.
// CHECK-LABEL: func.func @layer(
// CHECK:         scf.forall (%{{.*}}, %{{.*}}) in (2, 3)
// CHECK:           linalg.generic {{.*}} outs(%{{.*}} : tensor<48x64xf32>) {{.*}}gemmc.plan
// CHECK:           tensor.parallel_insert_slice {{.*}} [48, 64] [1, 1] : tensor<48x64xf32> into tensor<288x64xf32>
!a = tensor<6x48x32xf32>
!b = tensor<6x32x64xf32>
!c = tensor<6x48x64xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.batch_matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
