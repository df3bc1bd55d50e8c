// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=tabulate-bytes" --split-input-file --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=vectorize" --split-input-file --run \
// RUN:   | FileCheck %s --check-prefix=VECTOR

// CHECK-LABEL: func.func @layer
// CHECK:         math.tanh
// CHECK:         -> tensor<1x256xi8>
// CHECK:         %[[TABLE:.*]] = tensor.collapse_shape
// CHECK:         linalg.generic
// CHECK-NEXT:    ^bb0(%[[CODE:[a-z_0-9]*]]: i8
// CHECK-NEXT:      %[[PLACE:.*]] = arith.index_castui %[[CODE]]
// CHECK-NEXT:      tensor.extract %[[TABLE]][%[[PLACE]]]
// CHECK-NEXT:      linalg.yield
// VECTOR-NOT:     vector.gather
// VECTOR-COUNT-8: llvm.x86.avx2.pshuf.b
// VECTOR-NOT:     vector.gather
#each = affine_map<(m, n) -> (m, n)>
func.func @f(%x: tensor<?x40xi8>, %scale: tensor<f32> {gemmc.role = "constant"}, %y: tensor<?x40xi8>) -> tensor<?x40xi8> {
  %z = linalg.generic {indexing_maps = [#each, affine_map<(m, n) -> ()>, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %scale : tensor<?x40xi8>, tensor<f32>) outs(%y : tensor<?x40xi8>) {
  ^bb0(%code: i8, %step: f32, %old: i8):
    %least = arith.constant 0.01 : f32
    %real = arith.sitofp %code : i8 to f32
    %scaled = arith.mulf %real, %step : f32
    %bent = math.tanh %scaled : f32
    %steps = arith.divf %bent, %least : f32
    %result = arith.fptosi %steps : f32 to i8
    linalg.yield %result : i8
  } -> tensor<?x40xi8>
  return %z : tensor<?x40xi8>
}

// -----

// A scale that comes with each call would need a table for each.
// CHECK-LABEL: func.func @layer
// CHECK-NOT:     256xi8
#each = affine_map<(m, n) -> (m, n)>
func.func @f(%x: tensor<?x40xi8>, %scale: tensor<f32>, %y: tensor<?x40xi8>) -> tensor<?x40xi8> {
  %z = linalg.generic {indexing_maps = [#each, affine_map<(m, n) -> ()>, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x, %scale : tensor<?x40xi8>, tensor<f32>) outs(%y : tensor<?x40xi8>) {
  ^bb0(%code: i8, %step: f32, %old: i8):
    %least = arith.constant 0.01 : f32
    %real = arith.sitofp %code : i8 to f32
    %scaled = arith.mulf %real, %step : f32
    %bent = math.tanh %scaled : f32
    %steps = arith.divf %bent, %least : f32
    %result = arith.fptosi %steps : f32 to i8
    linalg.yield %result : i8
  } -> tensor<?x40xi8>
  return %z : tensor<?x40xi8>
}
