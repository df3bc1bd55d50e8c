// RUN: gemmc-opt %s --check-input --mlir-print-debuginfo --mlir-print-local-scope --run \
// RUN:   | FileCheck %s

// The op's name is kept in its location, for later messages.
// CHECK: linalg.matmul {{.*}} loc("linalg.matmul"(
func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x16xf32>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
