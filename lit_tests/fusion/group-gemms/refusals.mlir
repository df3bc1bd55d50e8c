// RUN: gemmc-opt %s --normalize-contractions --group-gemms --verify-diagnostics

!t = tensor<8x8xf32>
func.func @f(%x: !t, %w: !t, %c: !t) -> !t {
  // expected-error @below {{is not as fuse leaves it; run that just before}}
  %y = linalg.matmul ins(%x, %w : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}
