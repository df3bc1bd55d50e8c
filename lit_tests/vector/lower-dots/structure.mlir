// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=lower-dots" --split-input-file --run | FileCheck %s

// One query: the keys are read where they lie, and the lanes run along a key.
// CHECK-NOT: gemmc.dots
// CHECK:     memref.prefetch
// CHECK:     vector.fma
// CHECK:     vector.shuffle
!q = tensor<2x1x16xf32>
!kv = tensor<2x?x16xf32>
!scores = tensor<2x1x?xf32>
func.func @f(%q: !q, %k: !kv, %v: !kv) -> !q {
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %keys = tensor.dim %k, %c1 : !kv
  %empty = tensor.empty(%keys) : !scores
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : !scores) -> !scores
  %scores = linalg.contract indexing_maps = [affine_map<(h, s, l, d) -> (h, s, d)>, affine_map<(h, s, l, d) -> (h, l, d)>,
                                             affine_map<(h, s, l, d) -> (h, s, l)>]
      ins(%q, %k : !q, !kv) outs(%zeros : !scores) -> !scores
  %weights = linalg.softmax dimension(2) ins(%scores : !scores) outs(%empty : !scores) -> !scores
  %start = arith.constant dense<0.0> : !q
  %y = linalg.batch_matmul ins(%weights, %v : !scores, !kv) outs(%start : !q) -> !q
  return %y : !q
}
