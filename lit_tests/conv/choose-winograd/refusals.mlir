// RUN: gemmc-opt %s --choose-winograd --verify-diagnostics

func.func @f(%x: tensor<4xf32>, %w: tensor<3xf32>, %c: tensor<9xf32>) -> tensor<9xf32> {
  // expected-error @below {{whose sums do not start from zero; run mark-untuned first}}
  %y = linalg.generic {
      indexing_maps = [affine_map<(o, t) -> (o)>, affine_map<(o, t) -> (t)>, affine_map<(o, t) -> (o * 2 + t)>],
      iterator_types = ["reduction", "reduction"]}
      ins(%x, %w : tensor<4xf32>, tensor<3xf32>) outs(%c : tensor<9xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %term = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> tensor<9xf32>
  return %y : tensor<9xf32>
}
