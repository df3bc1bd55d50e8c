// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512-vnni threads=2 until=factor-scales" \
// RUN:   | FileCheck %s --check-prefix=DOT
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=factor-scales" --run \
// RUN:   | FileCheck %s --check-prefix=WIDE

// The dot takes one unsigned operand, so the weights gain 128, which the rows' sums take out again.
// DOT: arith.xori
// DOT: arith.extui
// DOT: arith.constant 128 : i32
// WIDE-NOT: arith.xori
func.func @f(%a: tensor<?x9xi8>, %b: tensor<9x5xi8>, %c: tensor<?x5xi32>) -> tensor<?x5xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x9xi8>, tensor<9x5xi8>) outs(%c : tensor<?x5xi32>) -> tensor<?x5xi32>
  return %y : tensor<?x5xi32>
}
