// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512 threads=1 emulate=true until=tile-registers" --run | FileCheck %s

// Each row of a 6x64 tile of f32 is four lines. They are asked for before the sums, and stored to after them.
// The residual's are asked for too.
// CHECK-LABEL: func.func private @gemm_
// CHECK-COUNT-4:   memref.prefetch {{.*}}, read, locality<3>, data
// CHECK:           memref.prefetch %[[TILE:.*]][%[[ROW:.*]], %c0], write, locality<3>, data
// CHECK-NEXT:      memref.prefetch %[[TILE]][%[[ROW]], %c16]
// CHECK-NEXT:      memref.prefetch %[[TILE]][%[[ROW]], %c32]
// CHECK-NEXT:      memref.prefetch %[[TILE]][%[[ROW]], %c48]
// CHECK-NEXT:    }
// CHECK:         "gemmc.micro_kernel"
// CHECK:         outs(%[[TILE]] :
func.func @f(%a: tensor<96x40xf32>, %b: tensor<40x128xf32> {gemmc.role = "constant"}, %c: tensor<96x128xf32>)
    -> tensor<96x128xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<96x40xf32>, tensor<40x128xf32>) outs(%c : tensor<96x128xf32>) -> tensor<96x128xf32>
  return %y : tensor<96x128xf32>
}
