// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=widen-storage" --split-input-file --run | FileCheck %s

// CHECK-LABEL: func.func @layer(
// CHECK-SAME:    %arg0: tensor<?xi8> {gemmc.dtype = "bool"
// CHECK-NOT:     xi1>
// CHECK:           arith.cmpi ne
// CHECK:           arith.extui %{{.*}} : i1 to i8
func.func @f(%keep: tensor<?xi1>, %x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xi1> {
  %is_less = arith.cmpf olt, %x, %y : tensor<?xf32>
  %both = arith.andi %keep, %is_less : tensor<?xi1>
  return %both : tensor<?xi1>
}
