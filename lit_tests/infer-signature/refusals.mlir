// RUN: gemmc-opt %s --infer-signature --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  // expected-error @below {{products or exact quotients}}
  %more = arith.addi %n, %n : index
  %y = tensor.empty(%more) : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// expected-error @below {{unique and is not 'out'}}
func.func @f(%x: tensor<2xf32> {gemmc.name = "out"}) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}
