// RUN: gemmc-opt %s --gemmc-pipeline="target=amx threads=1 emulate=true until=split-few-rows" --run --split-input-file \
// RUN:   | FileCheck %s

// Only the matrix unit's branch copies its activations.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         scf.if
// CHECK:           plan = {instruction = "vdpbf16ps.512", tile = [4, 32]}
// CHECK-NOT:       staged
// CHECK:         } else {
// CHECK:           plan = {instruction = "tdpbf16ps", tile = [32, 32]}, staged = "bf16"
func.func @f(%a: tensor<?x40xbf16>, %b: tensor<40x32xbf16> {gemmc.role = "constant"}, %c: tensor<?x32xf32>)
    -> tensor<?x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x40xbf16>, tensor<40x32xbf16>)
      outs(%c : tensor<?x32xf32>) -> tensor<?x32xf32>
  return %y : tensor<?x32xf32>
}

// -----

// Rows that are known to be few need no branch. Both operands are signed, as the weights were packed for tdpbssd.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     scf.if
// CHECK:         instruction = "vpdpbusd.512.signed"
// CHECK-NOT:     tile = [32, 32]
func.func @f(%a: tensor<3x40xi8>, %b: tensor<40x32xi8> {gemmc.role = "constant"}, %c: tensor<3x32xi32>)
    -> tensor<3x32xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<3x40xi8>, tensor<40x32xi8>)
      outs(%c : tensor<3x32xi32>) -> tensor<3x32xi32>
  return %y : tensor<3x32xi32>
}
