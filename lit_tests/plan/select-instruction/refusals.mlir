// RUN: gemmc-opt %s --set-target="target=avx512-vnni" --normalize-contractions --select-instruction \
// RUN:   --split-input-file --verify-diagnostics

// A dot of integers has integer sums.
func.func @float_sums(%a: tensor<4x8xi8>, %b: tensor<8x16xi8>, %c: tensor<4x16xf32>) -> tensor<4x16xf32> {
  // expected-error @below {{sums s8 x s8 in f32; avx512-vnni has no instruction for that; run factor-scales first}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xi8>, tensor<8x16xi8>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}

// -----

module attributes {gemmc.tuned = {"0" = {instruction = "tdpbf16ps", tile = [32, 32]}}} {
func.func @tuned_elsewhere(%a: tensor<4x8xbf16>, %b: tensor<8x16xbf16>, %c: tensor<4x16xf32>) -> tensor<4x16xf32> {
  // expected-error @below {{is tuned to 'tdpbf16ps' in (32, 32), which avx512-vnni cannot run on it}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xbf16>, tensor<8x16xbf16>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
}
