// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=generalize" --split-input-file --mlir-print-local-scope --run \
// RUN:   | FileCheck %s

// CHECK-LABEL: func.func @f(%arg0: tensor<4xf32>{{.*}}, %arg1: tensor<f32>
// CHECK:         tensor.extract %arg1[]
// CHECK-NOT:     dense<
// CHECK-NOT:     tensor.splat
// CHECK:         linalg.generic
// CHECK:           arith.addf {{.*}} : f32
// CHECK:         linalg.generic
// CHECK:           arith.mulf {{.*}} : f32
func.func @f(%x: tensor<4xf32>, %alpha: f32) -> tensor<4xf32> {
  %ones = arith.constant dense<1.0> : tensor<4xf32>
  %alphas = tensor.splat %alpha : tensor<4xf32>
  %sum = arith.addf %x, %ones : tensor<4xf32>
  %y = arith.mulf %sum, %alphas : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----

// CHECK-LABEL: func.func @named
// CHECK:         linalg.generic {{.*}} iterator_types = ["parallel", "parallel", "reduction"]
func.func @named(%a: tensor<?x8xf32>, %b: tensor<8x16xf32>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
