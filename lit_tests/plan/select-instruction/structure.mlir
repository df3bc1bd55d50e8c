// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=select-instruction" --run \
// RUN:   | FileCheck %s --check-prefix=AVX2
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512-bf16 threads=1 until=select-instruction" \
// RUN:   | FileCheck %s --check-prefix=DOT
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512 threads=1 until=fuse" --select-instruction="mr=3 nr=32" \
// RUN:   | FileCheck %s --check-prefix=FORCED

// AVX2:   plan = {instruction = "vfmadd231ps.256", tile = [6, 16]}
// 96 is two panels of 48, and would waste a quarter of two panels of 64.
// DOT:    plan = {instruction = "vdpbf16ps.512", tile = [8, 48]}
// FORCED: plan = {instruction = "vfmadd231ps.512", tile = [3, 32]}
func.func @f(%a: tensor<?x8xbf16>, %b: tensor<8x96xbf16>, %c: tensor<?x96xf32>)
    -> tensor<?x96xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xbf16>, tensor<8x96xbf16>) outs(%c : tensor<?x96xf32>) -> tensor<?x96xf32>
  return %y : tensor<?x96xf32>
}
