// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 emulate=true until=vectorize" --run | FileCheck %s

// Each element's neighbour is in the same vector, and in the same masked tail, since the width is even.
// CHECK: vector.shuffle {{.*}} [1, 0, 3, 2, 5, 4, 7, 6, 9, 8,
// CHECK: vector.maskedload
// CHECK: vector.shuffle {{.*}} [1, 0, 3, 2, 5, 4, 7, 6]
func.func @f(%x: tensor<?x5x22xf32>, %w: tensor<11x2x3x2xf32> {gemmc.role = "constant"}) -> tensor<?x3x11x2xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %batch = tensor.dim %x, %c0 : tensor<?x5x22xf32>
  %groups = tensor.expand_shape %x [[0], [1], [2, 3]] output_shape [%batch, 5, 11, 2]
      : tensor<?x5x22xf32> into tensor<?x5x11x2xf32>
  %empty = tensor.empty(%batch) : tensor<?x3x11x2xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x3x11x2xf32>) -> tensor<?x3x11x2xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(b, o, g, f, t, c) -> (b, o + t, g, c)>,
                                        affine_map<(b, o, g, f, t, c) -> (g, f, t, c)>,
                                        affine_map<(b, o, g, f, t, c) -> (b, o, g, f)>],
                       iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%groups, %w : tensor<?x5x11x2xf32>, tensor<11x2x3x2xf32>) outs(%start : tensor<?x3x11x2xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %product = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<?x3x11x2xf32>
  return %y : tensor<?x3x11x2xf32>
}
