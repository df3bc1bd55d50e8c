// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=split-row-classes" --verify-diagnostics

module attributes {gemmc.tuned = {"0" = {classes = [{rows = 1, mr = 40}]}}} {
func.func @f(%a: tensor<?x40xf32>, %b: tensor<40x32xf32> {gemmc.role = "constant"}, %c: tensor<?x32xf32>)
    -> tensor<?x32xf32> {
  // expected-error @below {{is tuned to 40 rows, which vfmadd231ps.256 cannot hold}}
  %y = linalg.matmul ins(%a, %b : tensor<?x40xf32>, tensor<40x32xf32>) outs(%c : tensor<?x32xf32>) -> tensor<?x32xf32>
  return %y : tensor<?x32xf32>
}
}
