// RUN: gemmc-opt %s --pass-destinations --verify-diagnostics

// expected-error @below {{must return ranked tensors}}
func.func @f(%x: f32) -> f32 {
  return %x : f32
}
