// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=lower-transpose" --run | FileCheck %s

// Eight pixels of each colour become one run.
// CHECK-COUNT-3: vector.load {{.*}} vector<8xf32>
// CHECK:         vector.shuffle {{.*}} [0, 8, 16, 1, 9, 17, 2,
// CHECK:         vector.store {{.*}} vector<24xf32>
func.func @f(%image: tensor<3x?xf32>, %pixels: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y = linalg.transpose ins(%image : tensor<3x?xf32>) outs(%pixels : tensor<?x3xf32>) permutation = [1, 0]
  return %y : tensor<?x3xf32>
}
