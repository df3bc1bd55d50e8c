// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-threads" --split-input-file --run \
// RUN:   | FileCheck %s

// Each thread takes half of N.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.forall (%{{.*}}) in (2)
// CHECK:           %[[HALF:.*]] = memref.subview %arg3[0, %{{.*}}] [8, 256]
// CHECK:           "gemmc.gemm"(%arg0, {{.*}}, %[[HALF]]) (
// CHECK:             arith.addf
func.func @f(%a: tensor<8x256xf32>, %b: tensor<256x512xf32> {gemmc.role = "constant"}, %c: tensor<8x512xf32>)
    -> tensor<8x512xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<8x256xf32>, tensor<256x512xf32>) outs(%c : tensor<8x512xf32>) -> tensor<8x512xf32>
  return %y : tensor<8x512xf32>
}

// -----

// One panel cannot occupy two threads unless there are rows enough, so few rows slice K.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.if
// CHECK:           scf.forall
// CHECK:             "gemmc.gemm"
// CHECK:               arith.addf
// CHECK:           %[[SLICES:.*]] = memref.alloc(%{{.*}}) : memref<?x16xf32>
// CHECK:           scf.forall
// CHECK:             %[[SLICE:.*]] = memref.subview %[[SLICES]][
// CHECK-NEXT:        "gemmc.gemm"({{.*}}, %[[SLICE]]) (
// CHECK-NOT:           arith.addf
// CHECK:           scf.forall
// CHECK:             %[[OUT:.*]] = memref.subview %arg4[
// CHECK:             linalg.fill {{.*}} outs(%[[SUMS:[^ ]*]] :
// CHECK-NEXT:        scf.for
// CHECK:               memref.subview %[[SLICES]][
// CHECK:             linalg.generic {{.*}} ins(%[[SUMS]], {{.*}} outs(%[[OUT]] :
func.func @f(%a: tensor<?x16384xf32>, %b: tensor<16384x16xf32> {gemmc.role = "constant"}, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x16384xf32>, tensor<16384x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// Too little work for a second thread.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     scf.forall
func.func @f(%a: tensor<1x64xf32>, %b: tensor<64x64xf32>, %c: tensor<1x64xf32>)
    -> tensor<1x64xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<1x64xf32>, tensor<64x64xf32>) outs(%c : tensor<1x64xf32>) -> tensor<1x64xf32>
  return %y : tensor<1x64xf32>
}

// -----

// Each thread takes three whole products of the batch.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.forall (%{{.*}}) in (2)
// CHECK:           %[[OWNER:.*]] = arith.remui
// CHECK:           arith.muli %[[OWNER]], %c3
// CHECK:           scf.while
// CHECK:             %[[OUT:.*]] = memref.subview %arg3[%{{.*}}, 0] [48, 64] [1, 1] : memref<288x64xf32
// CHECK:             "gemmc.gemm"({{.*}}, %c48, %c64, %c32, {{.*}}, %[[OUT]]) (
!a = tensor<6x48x32xf32>
!b = tensor<6x32x64xf32>
!c = tensor<6x48x64xf32>
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.batch_matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
