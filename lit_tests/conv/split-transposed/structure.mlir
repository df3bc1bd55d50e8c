// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=1 until=split-transposed" --run | FileCheck %s

// Of 5 taps at a stride of 3, two phases have two taps each, and one has one. So the 5 x 4 x 6 weights are all there is.
// CHECK-LABEL: func.func @layer(
// CHECK:         tensor.pad %{{.*}} low[0, 1, 0, 0] high[0, 1, 0, 0]
// CHECK:         ins(%{{.*}}, %{{.*}} : tensor<?x9x1x4xf32>, tensor<1x12x2x4xf32>) outs(%{{.*}} : tensor<?x8x1x12xf32>)
// CHECK:         ins(%{{.*}}, %{{.*}} : tensor<?x7x1x4xf32>, tensor<1x6x1x4xf32>) outs(%{{.*}} : tensor<?x7x1x6xf32>)
// CHECK:         linalg.generic {{.*}} outs(%{{.*}} : tensor<?x6xf32>)
// CHECK-NOT:     tensor.extract_slice
func.func @f(%x: tensor<?x7x4xf32>, %w: tensor<4x6x5xf32>) -> tensor<?x20x6xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x7x4xf32>
  %zero = arith.constant 0.0 : f32
  %start = tensor.splat %zero[%n] : tensor<?x23x6xf32>
  %whole = linalg.generic {
      indexing_maps = [affine_map<(n, o, f, t, c) -> (n, o, c)>, affine_map<(n, o, f, t, c) -> (c, f, t)>,
                       affine_map<(n, o, f, t, c) -> (n, o * 3 + t, f)>],
      iterator_types = ["parallel", "reduction", "parallel", "reduction", "reduction"]}
      ins(%x, %w : tensor<?x7x4xf32>, tensor<4x6x5xf32>) outs(%start : tensor<?x23x6xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %term = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %term : f32
    linalg.yield %next : f32
  } -> tensor<?x23x6xf32>
  %y = tensor.extract_slice %whole[0, 2, 0] [%n, 20, 6] [1, 1, 1] : tensor<?x23x6xf32> to tensor<?x20x6xf32>
  return %y : tensor<?x20x6xf32>
}
