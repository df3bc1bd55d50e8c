// RUN: gemmc-opt %s --resolve-symbols --split-input-file --verify-diagnostics

func.func @main() { return }
// expected-error @below {{is one of several that could be compiled: @main, @forward}}
func.func @forward() { return }

// -----

func.func private @again() {
  // expected-error @below {{calls @again recursively}}
  call @again() : () -> ()
  return
}
func.func @f() {
  call @again() : () -> ()
  return
}

// -----

func.func private @elsewhere()
func.func @f() {
  // expected-error @below {{calls @elsewhere, which has no body}}
  call @elsewhere() : () -> ()
  return
}

// -----

ml_program.global private mutable @state(dense<0.0> : tensor<2xf32>) : tensor<2xf32>
func.func @f() -> tensor<2xf32> {
  // expected-error @below {{uses @state, which is mutable}}
  %y = ml_program.global_load @state : tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

ml_program.global private @w(#ml_program.extern<tensor<2xf32>>) : tensor<2xf32>
func.func @f() -> tensor<2xf32> {
  // expected-error @below {{reads @w, which has no value}}
  %y = ml_program.global_load_const @w : tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

func.func @f() -> tensor<2xf32> {
  // expected-error @below {{has no values: dense_resource<__elided__>}}
  %y = arith.constant dense_resource<__elided__> : tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

func.func @f() -> tensor<2xf32> {
  // expected-error @below {{the resource 'lost' is not among}}
  %y = arith.constant dense_resource<lost> : tensor<2xf32>
  return %y : tensor<2xf32>
}

// -----

func.func @f() -> tensor<2xf32> {
  // expected-error @below {{needs 8 bytes for tensor<2xf32>, but the resource 'short' has 4}}
  %y = arith.constant dense_resource<short> : tensor<2xf32>
  return %y : tensor<2xf32>
}
{-# dialect_resources: { builtin: { short: "0x040000000000803F" } } #-}
