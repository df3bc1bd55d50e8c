// RUN: gemmc-opt %s --check-input --verify-diagnostics

func.func @f(%a: tensor<16xf32>, %s: tensor<2xf32>) -> tensor<16xf32> {
  %empty = tensor.empty() : tensor<16xi1>
  // expected-error @below {{makes a mask that would have to be stored}}
  %mask = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i floordiv 8)>,
                                           affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      ins(%a, %s : tensor<16xf32>, tensor<2xf32>) outs(%empty : tensor<16xi1>) {
  ^bb0(%item: f32, %limit: f32, %out: i1):
    %above = arith.cmpf ogt, %item, %limit : f32
    linalg.yield %above : i1
  } -> tensor<16xi1>
  %y = arith.uitofp %mask : tensor<16xi1> to tensor<16xf32>
  return %y : tensor<16xf32>
}
