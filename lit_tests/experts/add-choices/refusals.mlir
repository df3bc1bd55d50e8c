// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=normalize-contractions" --add-choices --verify-diagnostics

#x = affine_map<(m, c, n, k) -> (m, k)>
#choice = affine_map<(m, c, n, k) -> (m, c)>
#sum = affine_map<(m, c, n, k) -> (m, c, n)>
func.func @f(%x: tensor<?x32xf32>, %stack: tensor<3x24x32xf32> {gemmc.role = "constant"}, %choices: tensor<?x2xi64>,
             %shares: tensor<?x1x2xf32>, %start: tensor<?x1x24xf32>)
    -> tensor<?x1x24xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x32xf32>
  %empty = tensor.empty(%rows) : tensor<?x2x24xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x2x24xf32>) -> tensor<?x2x24xf32>
  %each = linalg.generic {indexing_maps = [#x, #choice, #sum],
                          iterator_types = ["parallel", "parallel", "parallel", "reduction"]}
      ins(%x, %choices : tensor<?x32xf32>, tensor<?x2xi64>) outs(%zeros : tensor<?x2x24xf32>) {
  ^bb0(%item: f32, %choice: i64, %total: f32):
    %expert = arith.index_cast %choice : i64 to index
    %n = linalg.index 2 : index
    %k = linalg.index 3 : index
    %weight = tensor.extract %stack[%expert, %n, %k] : tensor<3x24x32xf32>
    %product = arith.mulf %item, %weight : f32
    %next = arith.addf %total, %product : f32
    linalg.yield %next : f32
  } -> tensor<?x2x24xf32>
  // expected-error @below {{is not as fuse leaves it; run that just before}}
  %y = linalg.batch_matmul ins(%shares, %each : tensor<?x1x2xf32>, tensor<?x2x24xf32>)
      outs(%start : tensor<?x1x24xf32>) -> tensor<?x1x24xf32>
  return %y : tensor<?x1x24xf32>
}
