// RUN: gemmc-opt %s --gemmc-pipeline="target=opencl until=map-threads" --split-input-file --run | FileCheck %s

// A thread takes 16 bytes of the result. The count of blocks has a bound, so it may take several.
// CHECK-LABEL: func.func private @rows_
// CHECK:         index.minu %{{.*}}, %c65536
// CHECK:         gpu.launch
// CHECK:           scf.for
// CHECK:             vector.load {{.*}} vector<8xf16>
// CHECK-COUNT-8:     math.tanh
// CHECK:             vector.store {{.*}} vector<8xf16>
!t = tensor<?x24xf16>
func.func @f(%x: !t) -> !t {
  %y = linalg.map { math.tanh } ins(%x : !t) outs(%x : !t)
  return %y : !t
}

// -----

// A thread sums a block of a row. The literal that it starts from is copied to the device.
// CHECK-LABEL: func.func @layer_prepare(
// CHECK:         memref.get_global
// CHECK:         memref.copy
// CHECK-LABEL: func.func private @rows_
// CHECK:         gpu.launch
// CHECK:           scf.for {{.*}} iter_args
// CHECK:             arith.addf
// CHECK:           memref.store
func.func @f(%x: tensor<2x7xf32>) -> tensor<2x2xf32> {
  %start = arith.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(m, k) -> (m, k)>, affine_map<(m, k) -> (m, k floordiv 4)>],
                       iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<2x7xf32>) outs(%start : tensor<2x2xf32>) {
  ^bb0(%item: f32, %sum: f32):
    %next = arith.addf %sum, %item : f32
    linalg.yield %next : f32
  } -> tensor<2x2xf32>
  return %y : tensor<2x2xf32>
}
