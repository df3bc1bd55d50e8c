// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=recognize-attention" --split-input-file --run | FileCheck %s

// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     linalg.generic
// CHECK:         "gemmc.attention"
// CHECK-NOT:     linalg.generic
!q = tensor<2x5x16xf32>
!kv = tensor<2x?x16xf32>
!scores = tensor<2x5x?xf32>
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

// -----

// Keys and values that are widened are read as they are stored.
// CHECK-LABEL: func.func @layer(
// CHECK-NOT:     linalg.generic
// CHECK:         "gemmc.attention"
// CHECK-NOT:     linalg.generic
!q = tensor<2x5x16xf32>
!kv = tensor<2x40x16xf32>
!scores = tensor<2x5x40xf32>
func.func @f(%q: !q, %keys: tensor<2x40x16xbf16>, %values: tensor<2x40x16xf16>) -> !q {
  %k = arith.extf %keys : tensor<2x40x16xbf16> to !kv
  %v = arith.extf %values : tensor<2x40x16xf16> to !kv
  %zeros = arith.constant dense<0.0> : !scores
  %scores = linalg.contract indexing_maps = [affine_map<(h, s, l, d) -> (h, s, d)>, affine_map<(h, s, l, d) -> (h, l, d)>,
                                             affine_map<(h, s, l, d) -> (h, s, l)>]
      ins(%q, %k : !q, !kv) outs(%zeros : !scores) -> !scores
  %weights = linalg.softmax dimension(2) ins(%scores : !scores) outs(%zeros : !scores) -> !scores
  %start = arith.constant dense<0.0> : !q
  %y = linalg.batch_matmul ins(%weights, %v : !scores, !kv) outs(%start : !q) -> !q
  return %y : !q
}
