// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=extract-kernels" --split-input-file --run | FileCheck %s

// Equal GEMMs call one kernel. It numbers its GEMM 0, and each call has the number in the graph.
// CHECK:     func.func private @[[KERNEL:gemm_[0-9a-f]+]](
// CHECK:       "gemmc.gemm"
// CHECK:       }) {{.*}} id = 0
// CHECK-NOT: "gemmc.gemm"
// CHECK:     func.func @layer(
// CHECK:       call @[[KERNEL]](%arg0, %arg1, {{.*}} {gemmc.gemms = [0]}
// CHECK-NEXT:  call @[[KERNEL]](%{{[^,]*}}, %arg2, {{.*}} {gemmc.gemms = [1]}
// CHECK-NEXT:  return
!x = tensor<8x32xf32>
!w = tensor<32x32xf32>
func.func @f(%x: !x, %first: !w, %second: !w) -> !x {
  %zeros = arith.constant dense<0.0> : !x
  %h = linalg.matmul ins(%x, %first : !x, !w) outs(%zeros : !x) -> !x
  %y = linalg.matmul ins(%h, %second : !x, !w) outs(%zeros : !x) -> !x
  return %y : !x
}

// -----

// A group is one kernel, with the buffer that only it uses.
// CHECK:      func.func private @[[ROWS:rows_[0-9a-f]+]](
// CHECK:        memref.alloc() {{.*}} memref<8x1xf32>
// CHECK-NEXT:   linalg.fill
// CHECK:        arith.addf
// CHECK-NOT:  func.func
// CHECK:        arith.subf
// CHECK:      func.func @layer(
// CHECK-NOT:    memref.alloc
// CHECK:        call @[[ROWS]](%arg0, %arg1) :
// CHECK-NEXT:   return
!x = tensor<8x32xf32>
!sums = tensor<8x1xf32>
#each = affine_map<(m, k) -> (m, k)>
#row = affine_map<(m, k) -> (m, k floordiv 32)>
func.func @f(%x: !x) -> !x {
  %zeros = arith.constant dense<0.0> : !sums
  %sums = linalg.generic {indexing_maps = [#each, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : !x) outs(%zeros : !sums) {
  ^bb0(%item: f32, %total: f32):
    %next = arith.addf %total, %item : f32
    linalg.yield %next : f32
  } -> !sums
  %empty = tensor.empty() : !x
  %y = linalg.generic {indexing_maps = [#each, #row, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums : !x, !sums) outs(%empty : !x) {
  ^bb0(%item: f32, %sum: f32, %out: f32):
    %less = arith.subf %item, %sum : f32
    linalg.yield %less : f32
  } -> !x
  return %y : !x
}
