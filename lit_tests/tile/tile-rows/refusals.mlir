// RUN: gemmc-opt %s --tile-rows --split-input-file --verify-diagnostics

// expected-error @unknown {{the module needs the attribute gemmc.target}}
#each = affine_map<(m, k) -> (m, k)>
module attributes {gemmc.target = "avx2"} {
func.func @f(%x: memref<4x8xf32>, %item: f32) {
  linalg.generic {indexing_maps = [#each], iterator_types = ["parallel", "parallel"]} outs(%x : memref<4x8xf32>) {
  ^bb0(%out: f32):
    linalg.yield %item : f32
  }
  return
}
}

// -----

#each = affine_map<(m, k) -> (m, k)>
func.func @f(%x: tensor<4x8xf32>, %item: f32) -> tensor<4x8xf32> {
  // expected-error @below {{is on tensors; run bufferize first}}
  %y = linalg.generic {indexing_maps = [#each], iterator_types = ["parallel", "parallel"]} outs(%x : tensor<4x8xf32>) {
  ^bb0(%out: f32):
    linalg.yield %item : f32
  } -> tensor<4x8xf32>
  return %y : tensor<4x8xf32>
}
