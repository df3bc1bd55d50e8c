// RUN: gemmc-opt %s --fold-sizes --verify-diagnostics

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  %false = arith.constant false
  // expected-error @below {{it always fails: never}}
  cf.assert %false, "never"
  return %x : tensor<4xf32>
}
