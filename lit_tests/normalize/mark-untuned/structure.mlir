// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=mark-untuned" --split-input-file --run | FileCheck %s

// CHECK-NOT:  gemmc.untuned
// CHECK:        arith.negf
// CHECK:      linalg.generic {{.*}}gemmc.untuned
// CHECK:        math.atan
func.func @f(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %negated = arith.negf %x : tensor<?x4xf32>
  %y = math.atan %negated : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
