// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512-bf16 until=pack-weights" | FileCheck %s

// The dot takes K in pairs, so K = 7 is padded to four of them.
// CHECK: affine_map<(d0, d1) -> (d0 floordiv 64, d1 floordiv 2, d0 mod 64, d1 mod 2)>
// CHECK: linalg.fill {{.*}} -> tensor<1x4x64x2xbf16>
// CHECK: encoding = {codes = "bf16", layout = [64, 2, 0]}
func.func @f(%a: tensor<?x7xbf16>, %b: tensor<7x64xbf16> {gemmc.role = "constant"}, %c: tensor<?x64xf32>)
    -> tensor<?x64xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x7xbf16>, tensor<7x64xbf16>) outs(%c : tensor<?x64xf32>) -> tensor<?x64xf32>
  return %y : tensor<?x64xf32>
}
