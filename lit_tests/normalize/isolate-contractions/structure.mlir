// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=isolate-contractions" --split-input-file --run | FileCheck %s

// A function of one operand becomes an op on that operand.
// CHECK-LABEL: func.func @f(
// CHECK:         %[[A:.*]] = linalg.generic {{.*}} ins(%arg0 : tensor<?x8xf32>)
// CHECK:           math.tanh
// CHECK:         "reduction"]} ins(%[[A]], %arg1 :
// CHECK-NEXT:    ^bb0
// CHECK-NEXT:      arith.mulf
#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>
func.func @f(%x: tensor<?x8xf32>, %w: tensor<8x5xf32>, %c: tensor<?x5xf32>) -> tensor<?x5xf32> {
  %y = linalg.generic {indexing_maps = [#a, #b, #c], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%x, %w : tensor<?x8xf32>, tensor<8x5xf32>) outs(%c : tensor<?x5xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %t = math.tanh %a : f32
    %product = arith.mulf %t, %b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<?x5xf32>
  return %y : tensor<?x5xf32>
}

// -----

// The bytes are multiplied as they are. The weights' zero point is 0, so only their own sums are needed.
// CHECK-LABEL: func.func @f(
// CHECK:         "reduction"]} ins(%arg0, %arg1 : tensor<3x8xi8>, tensor<8x5xi8>)
// CHECK:         "reduction"]} ins(%arg1 : tensor<8x5xi8>) outs(%{{.*}} : tensor<1x5xi32>)
// CHECK-NOT:     "reduction"
// CHECK:           arith.subi
func.func @f(%x: tensor<3x8xi8>, %w: tensor<8x5xi8>, %c: tensor<3x5xi32>) -> tensor<3x5xi32> {
  %p = arith.constant -9 : i32
  %q = arith.constant 0 : i32
  %y = linalg.quantized_matmul ins(%x, %w, %p, %q : tensor<3x8xi8>, tensor<8x5xi8>, i32, i32)
      outs(%c : tensor<3x5xi32>) -> tensor<3x5xi32>
  return %y : tensor<3x5xi32>
}
