// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512-vnni threads=2 until=factor-scales" \
// RUN:   | FileCheck %s --check-prefix=DOT
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=factor-scales" --run \
// RUN:   | FileCheck %s --check-prefix=WIDE

// The dot takes one unsigned operand, so the weights gain 128, which the rows' sums take out again.
// DOT:      arith.xori
// DOT:      activations = "s8", encoding = {codes = "u8"}
// DOT:      arith.muli %c128_i32
// DOT-NEXT: arith.subi

// WIDE-NOT: arith.xori
// WIDE:     activations = "s8", encoding = {codes = "s8"}
func.func @f(%a: tensor<?x9xi8>, %b: tensor<9x5xi8>, %c: tensor<?x5xi32>) -> tensor<?x5xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x9xi8>, tensor<9x5xi8>) outs(%c : tensor<?x5xi32>) -> tensor<?x5xi32>
  return %y : tensor<?x5xi32>
}
