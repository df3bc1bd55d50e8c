// RUN: not gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=infer-signature" 2>&1 \
// RUN:   | FileCheck %s

// With a dynamic M, upstream's verifier does not see that 1000 is 32 blocks.
// CHECK: error: 'linalg.generic' cannot be compiled: it needs the sizes 31 and 32 to be equal
#each = affine_map<(m, k) -> (m, k)>
#block = affine_map<(m, k) -> (m, k floordiv 32)>
func.func @f(%x: tensor<?x1000xf32>, %empty: tensor<?x31xf32>) -> tensor<?x1000xf32> {
  %zero = arith.constant 0.0 : f32
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x31xf32>) -> tensor<?x31xf32>
  %sums = linalg.generic {indexing_maps = [#each, #block], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x1000xf32>) outs(%zeros : tensor<?x31xf32>) {
  ^bb0(%item: f32, %total: f32):
    %next = arith.addf %total, %item : f32
    linalg.yield %next : f32
  } -> tensor<?x31xf32>
  %y = linalg.generic {indexing_maps = [#each, #block, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums : tensor<?x1000xf32>, tensor<?x31xf32>) outs(%x : tensor<?x1000xf32>) {
  ^bb0(%item: f32, %sum: f32, %out: f32):
    %less = arith.subf %item, %sum : f32
    linalg.yield %less : f32
  } -> tensor<?x1000xf32>
  return %y : tensor<?x1000xf32>
}
