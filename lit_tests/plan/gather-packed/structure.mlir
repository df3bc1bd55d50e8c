// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=gather-packed" --run | FileCheck %s

// Sixteen codes fill three words. The note asks for the panels that the caller has already.
// CHECK: arith.xori
// CHECK: gemmc.words = {codes = "s6", layout = [8, 16, 4]}
// CHECK: tensor<1x2x24x1xi32> into tensor<48xi32>
// CHECK-COUNT-3: tensor.extract {{.*}} : tensor<48xi32>
// CHECK-NOT: tensor<160xi8>
func.func @f(%ids: tensor<?xi64>, %table: tensor<5x32xi8> {gemmc.role = "constant",
                                                           gemmc.codes = {codes = "s6", layout = [8, 16, 4], flipped = 1}})
    -> tensor<?x32xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %ids, %c0 : tensor<?xi64>
  %empty = tensor.empty(%rows) : tensor<?x32xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(m, k) -> (m)>, affine_map<(m, k) -> (m, k)>],
                       iterator_types = ["parallel", "parallel"]} ins(%ids : tensor<?xi64>) outs(%empty : tensor<?x32xf32>) {
  ^bb0(%id: i64, %out: f32):
    %row = arith.index_cast %id : i64 to index
    %k = linalg.index 1 : index
    %byte = tensor.extract %table[%row, %k] : tensor<5x32xi8>
    %code = arith.trunci %byte : i8 to i6
    %real = arith.sitofp %code : i6 to f32
    linalg.yield %real : f32
  } -> tensor<?x32xf32>
  return %y : tensor<?x32xf32>
}
