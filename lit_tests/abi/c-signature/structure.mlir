// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=c-signature" --run \
// RUN:   | FileCheck %s

// CHECK:      func.func @layer(
// CHECK-SAME:   %arg0: !llvm.ptr {gemmc.dtype = "f32", gemmc.name = "arg0", gemmc.shape = ["d0", 16]}
// CHECK-SAME:   %arg1: !llvm.ptr {{.*}}gemmc.role = "output"
// CHECK-SAME:   %arg2: index {gemmc.name = "d0", gemmc.parameter = "size"}
// CHECK-SAME:   %arg3: !llvm.ptr {gemmc.parameter = "workspace"}
// CHECK-SAME:   %arg4: !llvm.ptr {gemmc.parameter = "parallel_for"})
// CHECK-NOT:    memref.dim
func.func @f(%x: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %y = math.absf %x : tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
