// RUN: gemmc-opt %s --widen-storage --verify-diagnostics

func.func @f(%mask: tensor<4xi1>) -> tensor<4xi1> {
  // expected-error @below {{is a named op; run generalize first}}
  %y = linalg.copy ins(%mask : tensor<4xi1>) outs(%mask : tensor<4xi1>) -> tensor<4xi1>
  return %y : tensor<4xi1>
}
