// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=lower-untuned" --split-input-file --run | FileCheck %s

// CHECK-NOT: linalg.generic
// CHECK-DAG: arith.negf %{{.*}} : vector<
// CHECK-DAG: math.atan %{{.*}} : f32
func.func @f(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %negated = arith.negf %x : tensor<?x4xf32>
  %y = math.atan %negated : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
