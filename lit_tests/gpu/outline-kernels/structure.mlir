// RUN: gemmc-opt %s --gemmc-pipeline="target=gfx942 until=outline-kernels" --run | FileCheck %s

// The host passes the kernel's number, its words and the count of blocks. The partial sums are in the workspace.
// CHECK:       func.func private @[[HOST:gemm_[0-9a-f]+]](
// CHECK-SAME:    %[[LAUNCH:[a-z0-9]+]]: !llvm.ptr {gemmc.parameter = "parallel_for"}
// CHECK-NOT:     gpu.launch
// CHECK:         memref.view {{.*}} : memref<?xi8> to memref<2x?x64xf32>
// CHECK-NOT:     gpu.launch
// CHECK:         llvm.call %[[LAUNCH]](%c0_i64, %{{.*}}, %{{.*}}) : !llvm.ptr, (i64, !llvm.ptr, i64) -> ()
// CHECK:         llvm.call %[[LAUNCH]](%c1_i64, %{{.*}}, %{{.*}}) : !llvm.ptr, (i64, !llvm.ptr, i64) -> ()
// CHECK:       module @kernels {
// CHECK:         func.func @[[HOST]]_0({{.*}}memref<?x64xf16>{{.*}}) attributes {gemmc.frame = {shared = 8192 : i64, threads = 256 : i64}}
// CHECK:           amdgpu.mfma
// CHECK:         func.func @[[HOST]]_1({{.*}}memref<2x?x64xf32>
!a = tensor<?x64xf16>
!b = tensor<64x64xf16>
!c = tensor<?x64xf32>
module attributes {"gemmc.select-instances" = {instance = "f16_rc_64x64x32_2x2x1_32x32x16_padm_v8x8x8_compv3_intrawave_direct_split2"}} {
func.func @f(%a: !a, %b: !b, %c: !c) -> !c {
  %y = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
      ins(%a, %b : !a, !b) outs(%c : !c) -> !c
  return %y : !c
}
}
