// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512 threads=1 emulate=true until=tile-registers" --run | FileCheck %s

// Each row of a 6x64 tile of f32 is four lines. They are asked for before the sums, and stored to after them.
// The residual's are asked for too. Each is named by its last element, for a result that is not aligned.
// CHECK-LABEL: func.func private @gemm_
// CHECK-COUNT-4:   memref.prefetch {{.*}}, read, locality<3>, data
// CHECK:           memref.prefetch %[[TILE:.*]][%[[ROW:.*]], %c15], write, locality<3>, data
// CHECK-NEXT:      memref.prefetch %[[TILE]][%[[ROW]], %c31]
// CHECK-NEXT:      memref.prefetch %[[TILE]][%[[ROW]], %c47]
// CHECK-NEXT:      memref.prefetch %[[TILE]][%[[ROW]], %c63]
// CHECK-NEXT:    }
// CHECK:         "gemmc.micro_kernel"
// CHECK:         outs(%[[TILE]] :
func.func @f(%a: tensor<96x40xf32>, %b: tensor<40x128xf32> {gemmc.role = "constant"}, %c: tensor<96x128xf32>)
    -> tensor<96x128xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<96x40xf32>, tensor<40x128xf32>) outs(%c : tensor<96x128xf32>) -> tensor<96x128xf32>
  return %y : tensor<96x128xf32>
}
