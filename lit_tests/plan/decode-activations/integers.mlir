// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=decode-activations" --run \
// RUN:   | FileCheck %s

// Without an integer dot, the products are of 16-bit numbers, which cannot saturate.
// CHECK: %[[WIDE:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<?x9xi16>) {{.*}}gemmc.decode
// CHECK: linalg.generic {{.*}} ins(%[[WIDE]], {{.*}}vpmaddwd.256
func.func @f(%a: tensor<?x9xi8>, %b: tensor<9x16xi8>, %c: tensor<?x16xi32>) -> tensor<?x16xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x9xi8>, tensor<9x16xi8>) outs(%c : tensor<?x16xi32>) -> tensor<?x16xi32>
  return %y : tensor<?x16xi32>
}
