// RUN: gemmc-opt %s --expand-fp8 --verify-diagnostics

func.func @f(%x: tensor<?x9xf8E4M3FN>) -> tensor<?x9xf8E4M3FN> {
  // expected-error @below {{is on tensors; run generalize first}}
  %wide = arith.extf %x : tensor<?x9xf8E4M3FN> to tensor<?x9xf32>
  %squared = arith.mulf %wide, %wide : tensor<?x9xf32>
  %y = arith.truncf %squared : tensor<?x9xf32> to tensor<?x9xf8E4M3FN>
  return %y : tensor<?x9xf8E4M3FN>
}
