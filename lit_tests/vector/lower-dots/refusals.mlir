// RUN: gemmc-opt %s --set-target="target=avx2" --lower-dots --verify-diagnostics

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (k, n)>
#c = affine_map<(m, n, k) -> (m, n)>
func.func @f(%q: tensor<1x8xf32>, %k: tensor<8x8xf32>) -> tensor<1x8xf32> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = linalg.generic {indexing_maps = [#a, #b, #c], iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%q, %k : tensor<1x8xf32>, tensor<8x8xf32>) outs(%q : tensor<1x8xf32>) attrs = {gemmc.dots = 1} {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    linalg.yield %sum : f32
  } -> tensor<1x8xf32>
  return %y : tensor<1x8xf32>
}
