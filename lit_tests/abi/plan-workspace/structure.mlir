// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=plan-workspace" --split-input-file --run \
// RUN:   | FileCheck %s

// Each of two threads has a tile of sums: 6 x 16 x 4 bytes, and then a gap of 16 KiB. The layer needs what its kernel needs.
// CHECK:       func.func private @[[KERNEL:gemm_[0-9a-f]+]]_workspace() -> index
// CHECK:         return %c33536
// CHECK:       func.func private @[[KERNEL]](
// CHECK-NOT:     memref.alloc
// CHECK:         scf.forall (%[[THREAD:.*]]) in (2)
// CHECK:           %[[OFFSET:.*]] = arith.muli %c16768, %[[THREAD]]
// CHECK:           memref.view %{{.*}}[%[[OFFSET]]][] : memref<?xi8> to memref<6x16xf32>
// CHECK:       func.func @layer_workspace() -> index
// CHECK-NEXT:    %[[BYTES:.*]] = call @[[KERNEL]]_workspace()
// CHECK-NEXT:    return %[[BYTES]]
func.func @f(%a: tensor<6x256xf32>, %b: tensor<256x512xf32> {gemmc.role = "constant"}, %c: tensor<6x512xf32>)
    -> tensor<6x512xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<6x256xf32>, tensor<256x512xf32>) outs(%c : tensor<6x512xf32>) -> tensor<6x512xf32>
  return %y : tensor<6x512xf32>
}

// -----

// There are three intermediates of 4 KiB, and the third takes the room of the first. The kernel needs none.
// CHECK:       func.func private @[[ROWS:rows_[0-9a-f]+]]_workspace() -> index
// CHECK:         return %c0
// CHECK:       func.func @layer_workspace() -> index
// CHECK:         %[[NEED:.*]] = call @[[ROWS]]_workspace()
// CHECK-NEXT:    %[[TOTAL:.*]] = arith.addi %c8192, %[[NEED]]
// CHECK-NEXT:    return %[[TOTAL]]
!t = tensor<32x32xf32>
func.func @f(%x: !t) -> !t {
  %1 = linalg.transpose ins(%x : !t) outs(%x : !t) permutation = [1, 0]
  %2 = linalg.transpose ins(%1 : !t) outs(%x : !t) permutation = [1, 0]
  %3 = linalg.transpose ins(%2 : !t) outs(%x : !t) permutation = [1, 0]
  %4 = linalg.transpose ins(%3 : !t) outs(%x : !t) permutation = [1, 0]
  return %4 : !t
}
