// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=recognize-experts" --run | FileCheck %s

// It reads only the first column of each expert, so it is no GEMM.
// CHECK-NOT: gemmc.gemm
// CHECK: tensor.extract
#x = affine_map<(m, c, n, k) -> (m, k)>
#choice = affine_map<(m, c, n, k) -> (m, c)>
#sum = affine_map<(m, c, n, k) -> (m, c, n)>
func.func @f(%x: tensor<?x32xf32>, %stack: tensor<3x24x32xf32> {gemmc.role = "constant"}, %choices: tensor<?x2xi64>)
    -> tensor<?x2x24xf32> {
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
    %weight = tensor.extract %stack[%expert, %n, %c0] : tensor<3x24x32xf32>
    %product = arith.mulf %item, %weight : f32
    %next = arith.addf %total, %product : f32
    linalg.yield %next : f32
  } -> tensor<?x2x24xf32>
  return %each : tensor<?x2x24xf32>
}
