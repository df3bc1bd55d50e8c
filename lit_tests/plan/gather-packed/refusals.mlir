// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=gather-packed" --verify-diagnostics

// expected-error @below {{has a gemmc.codes on argument 1 that is no encoding of its bytes}}
func.func @f(%ids: tensor<?xi64>, %table: tensor<5x32xi8> {gemmc.role = "constant", gemmc.codes = {codes = "s6", layout = [8, 5, 4]}})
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
