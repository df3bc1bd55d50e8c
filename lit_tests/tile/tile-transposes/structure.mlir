// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=tile-transposes" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 emulate=true until=vectorize" --run \
// RUN:   | FileCheck %s --check-prefix=VECTORS

// The two spatial axes move as one, and the rounding goes with them. Threads share the pixels, 64 at a time.
// CHECK-LABEL: func.func private @rows_
// CHECK:         scf.forall
// CHECK:           scf.for
// CHECK:             scf.for {{.*}} step %c64
// CHECK:               linalg.generic {{.*}} ins(%{{.*}} : memref<1x?x20xf32, {{.*}}) outs(%{{.*}} : memref<1x20x?xf16,
// CHECK:                 arith.truncf

// VECTORS-NOT: vector.gather
// VECTORS:     vector.shuffle
// VECTORS-NOT: vector.gather
func.func @f(%x: tensor<3x?x30x20xf32>, %init: tensor<3x20x?x30xf32>) -> tensor<3x20x?x30xf16> {
  %turned = linalg.transpose ins(%x : tensor<3x?x30x20xf32>) outs(%init : tensor<3x20x?x30xf32>) permutation = [0, 3, 1, 2]
  %y = arith.truncf %turned : tensor<3x20x?x30xf32> to tensor<3x20x?x30xf16>
  return %y : tensor<3x20x?x30xf16>
}
