// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 emulate=true until=pass-destinations" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2" --run -o /dev/null

// The weights are packed ahead of a loop over time, and the product in it keeps its epilogue. A step ends by copying
// the new state over the old.
// CHECK-LABEL: func.func @layer(
// CHECK:         %[[PACKED:.*]] = linalg.generic {{.*}} outs(%{{.*}} : tensor<1x16x16x1xf32>)
// CHECK:         scf.for {{.*}} iter_args(%[[STATE:.*]] = %{{.*}}) -> (tensor<3x16xf32>)
// CHECK-NOT:       linalg.generic
// CHECK:           %[[NEXT:.*]] = "gemmc.gemm"(%[[STATE]], %[[PACKED]],
// CHECK:             math.tanh
// CHECK-NEXT:        "gemmc.yield"
// CHECK:           tensor.insert_slice %[[NEXT]] into %[[STATE]]
func.func @f(%x: tensor<?x3x16xf32>, %h0: tensor<3x16xf32>, %w: tensor<16x16xf32>) -> tensor<3x16xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %steps = tensor.dim %x, %c0 : tensor<?x3x16xf32>
  %last = scf.for %t = %c0 to %steps step %c1 iter_args(%h = %h0) -> tensor<3x16xf32> {
    %now = tensor.extract_slice %x[%t, 0, 0] [1, 3, 16] [1, 1, 1] : tensor<?x3x16xf32> to tensor<3x16xf32>
    %sums = linalg.matmul ins(%h, %w : tensor<3x16xf32>, tensor<16x16xf32>) outs(%now : tensor<3x16xf32>) -> tensor<3x16xf32>
    %next = math.tanh %sums : tensor<3x16xf32>
    scf.yield %next : tensor<3x16xf32>
  }
  return %last : tensor<3x16xf32>
}
