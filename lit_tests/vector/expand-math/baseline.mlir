// RUN: gemmc-opt %s --gemmc-pipeline="target=x86-64 threads=1 emulate=true until=expand-math" --run | FileCheck %s

// SSE2 has no FMA and no conversion to or from f16.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     {{vector.fma|arith.extf|arith.truncf}}
// CHECK:         arith.mulf {{.*}} vector<4xf32>
// CHECK-NOT:     {{vector.fma|arith.extf|arith.truncf}}
func.func @f(%a: tensor<4x9xf16>, %b: tensor<9x16xf16> {gemmc.role = "constant"}, %c: tensor<4x16xf16>)
    -> tensor<4x16xf16> {
  %y = linalg.matmul ins(%a, %b : tensor<4x9xf16>, tensor<9x16xf16>)
      outs(%c : tensor<4x16xf16>) -> tensor<4x16xf16>
  return %y : tensor<4x16xf16>
}
