// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=hoist-constants" --split-input-file --run \
// RUN:   | FileCheck %s

// CHECK-LABEL: func.func @layer_prepare(%arg0: tensor<8x16xf32>
// CHECK:         %[[PACKED:.*]] = linalg.generic {{.*}} ins(%arg0 {{.*}} outs(%{{.*}} : tensor<1x8x16x1xf32>)
// CHECK:         return %[[PACKED]]
// CHECK:       func.func @layer({{.*}}, %arg2: tensor<1x8x16x1xf32> {gemmc.role = "constant"})
// CHECK-NOT:     linalg.generic
// CHECK:         "gemmc.gemm"(%arg0, %arg2,
func.func @f(%a: tensor<6x8xf32>, %b: tensor<8x16xf32> {gemmc.role = "constant"}, %c: tensor<6x16xf32>)
    -> tensor<6x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<6x8xf32>, tensor<8x16xf32>) outs(%c : tensor<6x16xf32>) -> tensor<6x16xf32>
  return %y : tensor<6x16xf32>
}

// -----

// With no constants there is nothing to prepare.
// CHECK-LABEL: module
// CHECK-NEXT:  func.func @layer(
// CHECK:         "gemmc.gemm"(%arg0, %arg1,
// CHECK-NOT:   @layer_prepare
func.func @f(%a: tensor<6x8xf32>, %b: tensor<8x16xf32>, %c: tensor<6x16xf32>)
    -> tensor<6x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<6x8xf32>, tensor<8x16xf32>) outs(%c : tensor<6x16xf32>) -> tensor<6x16xf32>
  return %y : tensor<6x16xf32>
}
