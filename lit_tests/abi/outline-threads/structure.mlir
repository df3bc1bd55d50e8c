// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=outline-threads" --run \
// RUN:   | FileCheck %s

// CHECK:     func.func private @[[KERNEL:gemm_[0-9a-f]+]]_task0(%[[CLOSURE:.*]]: !llvm.ptr, %{{.*}}: index)
// CHECK:       llvm.load %[[CLOSURE]]
// CHECK:       vector.fma
// CHECK:     func.func private @[[KERNEL]]({{.*}}, %[[PARALLEL_FOR:arg[0-9]+]]: !llvm.ptr {gemmc.parameter = "parallel_for"})
// CHECK-NOT:   scf.forall
// CHECK:       constant @[[KERNEL]]_task0
// CHECK:       llvm.call %[[PARALLEL_FOR]](
func.func @f(%a: tensor<6x256xf32>, %b: tensor<256x512xf32> {gemmc.role = "constant"}, %c: tensor<6x512xf32>)
    -> tensor<6x512xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<6x256xf32>, tensor<256x512xf32>) outs(%c : tensor<6x512xf32>) -> tensor<6x512xf32>
  return %y : tensor<6x512xf32>
}
