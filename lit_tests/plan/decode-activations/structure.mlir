// RUN: gemmc-opt %s --gemmc-pipeline="target=znver3 threads=2 until=decode-activations" --split-input-file --run \
// RUN:   | FileCheck %s

// The activations are widened ahead of the micro-kernel. The weights stay narrow.
// CHECK-LABEL: func.func @layer
// CHECK:         "gemmc.gemm"(%arg0, %arg1,
// CHECK:         }) {{.*}} activations = "f16", encoding = {codes = "f16"}, {{.*}} staged = "f32"
func.func @f(%a: tensor<?x8xf16>, %b: tensor<8x16xf16>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf16>, tensor<8x16xf16>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// CHECK-LABEL: func.func @layer
// CHECK:         "gemmc.gemm"(%arg0, %arg1,
// CHECK-NOT:     staged
func.func @f32_is_ready(%a: tensor<?x8xf32>, %b: tensor<8x16xf32>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// CHECK-LABEL: func.func @layer
// CHECK:         }) {{.*}} activations = "f32", {{.*}} staged = "f32"
!a = tensor<4x1024xf32>
!b = tensor<1024x768xf32>
!c = tensor<4x768xf32>
func.func @rows_4096_bytes_apart(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}

// -----

// Without an integer dot, the products are of 16-bit numbers, which cannot saturate.
// CHECK-LABEL: func.func @layer
// CHECK:         }) {{.*}} activations = "s8", {{.*}} plan = {instruction = "vpmaddwd.256", {{.*}} staged = "s16"
func.func @f(%a: tensor<?x9xi8>, %b: tensor<9x16xi8>, %c: tensor<?x16xi32>) -> tensor<?x16xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x9xi8>, tensor<9x16xi8>) outs(%c : tensor<?x16xi32>) -> tensor<?x16xi32>
  return %y : tensor<?x16xi32>
}

// -----

// A convolution's GEMM takes the image, so the matrix of all its windows is never stored.
// CHECK-LABEL: func.func @layer
// CHECK-NOT:     gemmc.windows
// CHECK:         "gemmc.gemm"(%arg0,
// CHECK:         }) {{.*}} staged = "f32", windows = {
func.func @f(%x: tensor<?x12x3xf32>, %w: tensor<3x3x16xf32>, %c: tensor<?x10x16xf32>) -> tensor<?x10x16xf32> {
  %y = linalg.conv_1d_nwc_wcf ins(%x, %w : tensor<?x12x3xf32>, tensor<3x3x16xf32>)
      outs(%c : tensor<?x10x16xf32>) -> tensor<?x10x16xf32>
  return %y : tensor<?x10x16xf32>
}
