// RUN: gemmc-opt %s --hoist-constants --verify-diagnostics

// expected-error @below {{is not @layer; run infer-signature first}}
func.func @f(%a: tensor<6x8xf32>, %b: tensor<8x16xf32> {gemmc.role = "constant"}, %c: tensor<6x16xf32>)
    -> tensor<6x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<6x8xf32>, tensor<8x16xf32>) outs(%c : tensor<6x16xf32>) -> tensor<6x16xf32>
  return %y : tensor<6x16xf32>
}
