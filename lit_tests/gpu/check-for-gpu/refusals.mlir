// RUN: gemmc-opt %s --gemmc-pipeline="target=sm_80 until=check-for-gpu" --verify-diagnostics

func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{'math.atan' has no GPU kernel, since it needs upstream's generic lowering}}
  %y = math.atan %x : tensor<4xf32>
  return %y : tensor<4xf32>
}
