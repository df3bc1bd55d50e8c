// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=normalize-views" --split-input-file --run | FileCheck %s

// The op after a concatenation is done for each piece, which then goes to its place.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     tensor.concat
// CHECK:         linalg.generic {{.*}} ins(%arg0 : tensor<?x4xf32>)
// CHECK:         linalg.generic {{.*}} ins(%arg1 : tensor<?x6xf32>)
// CHECK-COUNT-2: tensor.insert_slice
func.func @f(%a: tensor<?x4xf32>, %b: tensor<?x6xf32>) -> tensor<?x10xf32> {
  %both = tensor.concat dim(1) %a, %b : (tensor<?x4xf32>, tensor<?x6xf32>) -> tensor<?x10xf32>
  %y = arith.negf %both : tensor<?x10xf32>
  return %y : tensor<?x10xf32>
}

// -----

// A pad is an elementwise op that chooses between an element and the filler.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     tensor.pad
// CHECK:           tensor.extract
// CHECK:           arith.select
func.func @f(%x: tensor<4xf32>) -> tensor<7xf32> {
  %filler = arith.constant 2.0 : f32
  %y = tensor.pad %x low[1] high[2] {
  ^bb0(%i: index):
    tensor.yield %filler : f32
  } : tensor<4xf32> to tensor<7xf32>
  return %y : tensor<7xf32>
}
