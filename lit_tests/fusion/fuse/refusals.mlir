// RUN: gemmc-opt %s --fuse --verify-diagnostics

!t = tensor<4x4xf32>
#id = affine_map<(i, j) -> (i, j)>
func.func @f(%x: !t) -> (!t, !t) {
  // expected-error @below {{must write all its results through one permutation}}
  %y:2 = linalg.generic {indexing_maps = [#id, #id, affine_map<(i, j) -> (j, i)>], iterator_types = ["parallel", "parallel"]}
      ins(%x : !t) outs(%x, %x : !t, !t) {
  ^bb0(%in: f32, %first: f32, %second: f32):
    linalg.yield %in, %in : f32, f32
  } -> (!t, !t)
  return %y#0, %y#1 : !t, !t
}
