// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=lower-transpose" --run | FileCheck %s

// The activations are transposed and widened into the rows that the micro-kernel reads.
// CHECK-LABEL:   func.func private @gemm_
// CHECK:           %[[ROWS:[a-z_0-9]+]] = memref.subview %alloc
// CHECK-COUNT-8:   vector.load {{.*}} vector<8xf16>
// CHECK-COUNT-24:  vector.shuffle
// CHECK-COUNT-8:   vector.store {{.*}}, %[[ROWS]]{{.*}} vector<8xf32>
// CHECK:           memref.load
// CHECK:           arith.extf {{.*}} : f16 to f32
// CHECK:           %[[TILE:[a-z_0-9]+]] = memref.subview %[[ROWS]]
// CHECK:           "gemmc.micro_kernel"(%[[TILE]],
func.func @f(%a: tensor<19x?xf16>, %b: tensor<19x8xf16> {gemmc.role = "constant"}, %c: tensor<?x8xf32>)
    -> tensor<?x8xf32> {
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (k, n)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : tensor<19x?xf16>, tensor<19x8xf16>) outs(%c : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}
