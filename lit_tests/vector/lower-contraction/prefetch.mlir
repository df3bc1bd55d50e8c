// RUN: gemmc-opt %s --gemmc-pipeline="target=znver3 threads=2 until=lower-contraction" --split-input-file --run \
// RUN:   | FileCheck %s

// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.for {{.*}} iter_args
// CHECK:           memref.prefetch {{.*}}, read, locality<2>, data
// CHECK:           scf.for {{.*}} iter_args
// CHECK-NOT:         memref.prefetch
// CHECK:             vector.fma
func.func @f(%a: tensor<18x40xf16>, %b: tensor<40x32xf16> {gemmc.role = "constant"}, %c: tensor<18x32xf32>)
    -> tensor<18x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<18x40xf16>, tensor<40x32xf16>) outs(%c : tensor<18x32xf32>) -> tensor<18x32xf32>
  return %y : tensor<18x32xf32>
}

// -----

// Weights in f32 come twice as fast, so a full tile also asks for its own lines 4 KiB ahead.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.for {{.*}} iter_args
// CHECK:           memref.prefetch {{.*}}, read, locality<2>, data
// CHECK:           scf.for {{.*}} iter_args
// CHECK:             memref.prefetch {{.*}}, %c1024], read, locality<3>, data
// CHECK:             vector.fma
func.func @f(%a: tensor<18x40xf32>, %b: tensor<40x32xf32> {gemmc.role = "constant"}, %c: tensor<18x32xf32>)
    -> tensor<18x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<18x40xf32>, tensor<40x32xf32>) outs(%c : tensor<18x32xf32>) -> tensor<18x32xf32>
  return %y : tensor<18x32xf32>
}

// -----

// Weights that are packed in the call are in cache already.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     memref.prefetch {{.*}} read, locality<2>
func.func @f(%a: tensor<18x40xf32>, %b: tensor<40x32xf32>, %c: tensor<18x32xf32>)
    -> tensor<18x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<18x40xf32>, tensor<40x32xf32>) outs(%c : tensor<18x32xf32>) -> tensor<18x32xf32>
  return %y : tensor<18x32xf32>
}

// -----

// One row widens one stream of bytes. It asks for each line once, a little way ahead.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.for {{.*}} iter_args
// CHECK:           memref.prefetch {{.*}}, read, locality<3>, data
// CHECK-NOT:       memref.prefetch
// CHECK:           vector.load {{.*}} vector<16xi8>
// CHECK-NOT:       memref.prefetch
// CHECK:           vector.load {{.*}} vector<16xi8>
// CHECK-NOT:       memref.prefetch
// CHECK:           vector.load {{.*}} vector<16xi8>
// CHECK-NOT:       memref.prefetch
// CHECK:           vector.load {{.*}} vector<16xi8>
// CHECK:           memref.prefetch
func.func @f(%a: tensor<1x64xi8>, %b: tensor<64x16xi8> {gemmc.role = "constant"}, %c: tensor<1x16xi32>)
    -> tensor<1x16xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<1x64xi8>, tensor<64x16xi8>) outs(%c : tensor<1x16xi32>) -> tensor<1x16xi32>
  return %y : tensor<1x16xi32>
}
