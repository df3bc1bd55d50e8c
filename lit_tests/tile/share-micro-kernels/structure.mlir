// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=share-micro-kernels" --split-input-file --run \
// RUN:   | FileCheck %s

// Two GEMMs of one group call one micro-kernel, which the object file does not export.
// CHECK:     func.func private @[[MICRO:gemm_[0-9a-f]+_micro0]]({{.*}} #llvm.linkage<internal>
// CHECK:       "gemmc.micro_kernel"
// CHECK-NOT: "gemmc.micro_kernel"
// CHECK:       call @[[MICRO]](
// CHECK-NOT: "gemmc.micro_kernel"
// CHECK:       call @[[MICRO]](
// CHECK-NOT: "gemmc.micro_kernel"
// CHECK:     func.func @layer(
!t = tensor<32x32xf32>
func.func @f(%x: !t, %q: !t {gemmc.role = "constant"}, %k: !t {gemmc.role = "constant"}, %c: !t) -> (!t, !t) {
  %y = linalg.matmul ins(%x, %q : !t, !t) outs(%c : !t) -> !t
  %z = linalg.matmul ins(%x, %k : !t, !t) outs(%c : !t) -> !t
  return %y, %z : !t, !t
}

// -----

// Micro-kernels on weights of different types stay where they are.
// CHECK-NOT:     _micro0
// CHECK:         func.func private @gemm_
// CHECK-COUNT-2:   "gemmc.micro_kernel"
// CHECK-NOT:     _micro0
// CHECK:         call @gemm_{{.*}} {gemmc.gemms = [0, 1]}
!t = tensor<4x32xf32>
!q = tensor<32x32xf32>
!k = tensor<32x32xf16>
func.func @f(%x: !t, %q: !q {gemmc.role = "constant"}, %k: !k {gemmc.role = "constant"}, %c: !t) -> (!t, !t) {
  %y = linalg.matmul ins(%x, %q : !t, !q) outs(%c : !t) -> !t
  %z = linalg.matmul ins(%x, %k : !t, !k) outs(%c : !t) -> !t
  return %y, %z : !t, !t
}
