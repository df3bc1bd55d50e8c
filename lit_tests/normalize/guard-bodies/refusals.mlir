// RUN: gemmc-opt %s --guard-bodies --verify-diagnostics

func.func @f(%x: tensor<i32>) -> tensor<i32> {
  %n = tensor.extract %x[] : tensor<i32>
  // expected-error @below {{may divide by zero, which gemmc checks only in the body of a linalg op}}
  %one = arith.divsi %n, %n : i32
  return %x : tensor<i32>
}
