// RUN: gemmc-opt %s --gemmc-pipeline="target=znver3 threads=2 until=pad-rows" --split-input-file --run | FileCheck %s

// The first product writes its rows a line further apart, and the second reads them where they lie.
// CHECK-LABEL: func.func @layer
// CHECK:         %[[WIDE:.*]] = memref.alloc(%{{.*}}) : memref<?x1040xf32>
// CHECK:         %[[ROWS:.*]] = memref.subview %[[WIDE]]{{.*}} to memref<?x1024xf32, strided<[1040, 1]>>
// CHECK:         "gemmc.gemm"(%arg0, {{.*}}, %[[ROWS]])
// CHECK:         "gemmc.gemm"(%[[ROWS]],
// CHECK-NOT:     staged
!x = tensor<?x8xf32>
!h = tensor<?x1024xf32>
!y = tensor<?x768xf32>
func.func @computed(%x: !x, %up: tensor<8x1024xf32>, %down: tensor<1024x768xf32>, %b: !h, %c: !y) -> !y {
  %h = linalg.matmul ins(%x, %up : !x, tensor<8x1024xf32>) outs(%b : !h) -> !h
  %y = linalg.matmul ins(%h, %down : !h, tensor<1024x768xf32>) outs(%c : !y) -> !y
  return %y : !y
}

// -----

// The caller has laid out an input, and a result too.
// CHECK-LABEL: func.func @layer
// CHECK-NOT:     1040
// CHECK-COUNT-2: staged = "f32"
!x = tensor<4x1024xf32>
!y = tensor<4x768xf32>
func.func @given(%x: !x, %up: tensor<1024x1024xf32>, %down: tensor<1024x768xf32>, %b: !x, %c: !y) -> (!x, !y) {
  %h = linalg.matmul ins(%x, %up : !x, tensor<1024x1024xf32>) outs(%b : !x) -> !x
  %y = linalg.matmul ins(%h, %down : !x, tensor<1024x768xf32>) outs(%c : !y) -> !y
  return %h, %y : !x, !y
}
