// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=c-signature" --run \
// RUN:   | FileCheck %s

// A kernel takes each memref as an address and its dynamic sizes.
// CHECK:      func.func private @[[KERNEL:rows_[0-9a-f]+]](%arg0: !llvm.ptr, %arg1: index, %arg2: !llvm.ptr, %arg3: index,
// CHECK-SAME:   %arg4: !llvm.ptr {gemmc.parameter = "workspace"}, %arg5: !llvm.ptr {gemmc.parameter = "parallel_for"})
// The entry takes tables of addresses, and its attribute describes the tensors in them.
// CHECK:      func.func @layer(
// CHECK-SAME:   %arg0: !llvm.ptr {gemmc.parameter = "tensors"}, %arg1: !llvm.ptr {gemmc.parameter = "constants"}
// CHECK-SAME:   %arg2: index {gemmc.name = "d0", gemmc.parameter = "size"}
// CHECK-SAME:   %arg3: !llvm.ptr {gemmc.parameter = "workspace"}
// CHECK-SAME:   %arg4: !llvm.ptr {gemmc.parameter = "parallel_for"})
// CHECK-SAME:   gemmc.tensors = [{dtype = "f32", name = "arg0", shape = ["d0", 16]}, {{.*}}role = "output"
// CHECK-NOT:    memref.dim
// CHECK:        call @[[KERNEL]]({{.*}}, %arg3, %arg4)
func.func @f(%x: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %y = math.absf %x : tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
