// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=lower-contraction" --run \
// RUN:   | FileCheck %s

// The blocks' own sums never reach memory: a loop over the blocks carries the totals.
// CHECK-LABEL: func.func private @gemm_
// CHECK-NOT:     gemmc.micro_kernel
// CHECK:         case 1 {
// CHECK:           memref.prefetch
// CHECK:           %[[STOP:.*]] = index.minu %{{.*}}, %c2
// CHECK-NEXT:      scf.for %{{.*}} to %[[STOP]] step %c1 iter_args{{.*}} -> (vector<8xf32>, vector<8xf32>)
// A block of 32 is written out, summed in 16 bits, and widened once.
// CHECK-NOT:         scf.for
// CHECK:             arith.andi {{.*}} : vector<32xi8>
// CHECK-COUNT-16:    llvm.call_intrinsic "llvm.x86.avx2.pmadd.ub.sw"
// CHECK-NEXT:        arith.addi {{.*}} : vector<16xi16>
// CHECK-NOT:         vector.store
// CHECK:             llvm.call_intrinsic "llvm.x86.avx2.pmadd.wd"
// CHECK-NOT:         vector.store
// CHECK:             arith.sitofp {{.*}} : vector<8xi32> to vector<8xf32>
// CHECK:             math.fma
func.func @f(%p: tensor<?x64xi8>, %sa: f32, %q: tensor<16x64xi8> {gemmc.role = "constant"},
             %sw: tensor<16x2xf32> {gemmc.role = "constant"}, %c: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %c0 = arith.constant 0 : index
  %m = tensor.dim %p, %c0 : tensor<?x64xi8>
  %x_empty = tensor.empty(%m) : tensor<?x64xf32>
  %x = linalg.map ins(%p : tensor<?x64xi8>) outs(%x_empty : tensor<?x64xf32>) (%code: i8, %out: f32) {
    %wide = arith.extsi %code : i8 to i32
    %real = arith.sitofp %wide : i32 to f32
    %value = arith.mulf %real, %sa : f32
    linalg.yield %value : f32
  }
  %w_empty = tensor.empty() : tensor<16x64xf32>
  %w = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 32)>,
                                        affine_map<(n, k) -> (n, k)>], iterator_types = ["parallel", "parallel"]}
      ins(%q, %sw : tensor<16x64xi8>, tensor<16x2xf32>) outs(%w_empty : tensor<16x64xf32>) {
  ^bb0(%code: i8, %scale: f32, %out: f32):
    %low = arith.trunci %code : i8 to i4
    %real = arith.sitofp %low : i4 to f32
    %weight = arith.mulf %real, %scale : f32
    linalg.yield %weight : f32
  } -> tensor<16x64xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                                        affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<?x64xf32>, tensor<16x64xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
