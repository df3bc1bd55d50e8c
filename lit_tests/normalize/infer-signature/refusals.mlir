// RUN: gemmc-opt %s --infer-signature --split-input-file --verify-diagnostics

func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %more = arith.shli %n, %n : index
  // expected-error @below {{a size or an offset from 'arith.shli' is no sum, product or quotient}}
  %y = tensor.empty(%more) : tensor<?xf32>
  return %y : tensor<?xf32>
}

// -----

// expected-error @below {{unique and is not 'out'}}
func.func @f(%x: tensor<2xf32> {gemmc.name = "out"}) -> tensor<2xf32> {
  return %x : tensor<2xf32>
}

// -----

func.func @f(%x: tensor<?x4xf32>, %h: tensor<4xf32>) -> tensor<4xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c9 = arith.constant 9 : index
  %last = scf.for %t = %c0 to %c9 step %c1 iter_args(%old = %h) -> tensor<4xf32> {
    // expected-error @below {{must take one index of an axis that is as long as the loop}}
    %row = tensor.extract_slice %x[%t, 0] [1, 4] [1, 1] : tensor<?x4xf32> to tensor<4xf32>
    scf.yield %row : tensor<4xf32>
  }
  return %last : tensor<4xf32>
}
