// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=decode-activations" --split-input-file --run \
// RUN:   | FileCheck %s

// CHECK-LABEL: func.func @layer
// CHECK:         %[[WIDE:.*]] = linalg.generic {{.*}} ins(%arg0 : tensor<?x8xf16>) outs({{.*}} : tensor<?x8xf32>) {{.*}}gemmc.decode
// CHECK:         linalg.generic {{.*}} ins(%[[WIDE]], {{.*}}gemmc.plan
// CHECK-NEXT:    ^bb0(%{{.*}}: f32, %{{.*}}: f16, %{{.*}}: f32)
func.func @f(%a: tensor<?x8xf16>, %b: tensor<8x16xf16>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf16>, tensor<8x16xf16>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// CHECK-LABEL: func.func @layer
// CHECK:         linalg.generic {{.*}} ins(%arg0, {{.*}}gemmc.plan
func.func @f32_is_ready(%a: tensor<?x8xf32>, %b: tensor<8x16xf32>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// CHECK-LABEL: func.func @layer
// CHECK:         %[[COPY:.*]] = linalg.generic {{.*}} ins(%arg0 : tensor<4x1024xf32>) {{.*}}gemmc.decode
// CHECK:         linalg.generic {{.*}} ins(%[[COPY]], {{.*}}gemmc.plan
!a = tensor<4x1024xf32>
!b = tensor<1024x768xf32>
!c = tensor<4x768xf32>
func.func @rows_4096_bytes_apart(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
