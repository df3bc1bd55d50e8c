// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=fuse" --split-input-file --run \
// RUN:   | FileCheck %s

// The start value, a scale and an activation share one store. The sum is an output too, so it is a second result.
// CHECK-LABEL: func.func @layer
// CHECK-NOT:     linalg.generic
// CHECK:         %[[Y:.*]]:2 = "gemmc.gemm"(%arg0, %arg1, %arg2,
// CHECK:           %[[SUM:.*]] = arith.addf
// CHECK:           arith.mulf
// CHECK:           %[[TANH:.*]] = math.tanh
// CHECK-NEXT:      "gemmc.yield"(%[[SUM]], %[[TANH]])
// CHECK-NOT:     linalg.generic
// CHECK:         return %[[Y]]#0, %[[Y]]#1
!t = tensor<5x4xf32>
func.func @f(%a: tensor<5x8xf32>, %b: tensor<8x4xf32>, %c: !t) -> (!t, !t) {
  %sum = linalg.matmul ins(%a, %b : tensor<5x8xf32>, tensor<8x4xf32>) outs(%c : !t) -> !t
  %half = arith.constant dense<0.5> : !t
  %scaled = arith.mulf %sum, %half : !t
  %y = math.tanh %scaled : !t
  return %sum, %y : !t, !t
}

// -----

// [S, N] against rows of B * S has no indexing map: the epilogue finds it by `row mod S`.
// CHECK-LABEL: func.func @layer
// CHECK-NOT:     linalg.generic
// CHECK:         "gemmc.gemm"
// CHECK:         ^bb0(%[[ROW:[a-z0-9]+]]: index,
// CHECK:           arith.remui %[[ROW]],
// CHECK:           tensor.extract
// CHECK:           "gemmc.yield"
// CHECK-NOT:     linalg.generic
// CHECK:         return
!t = tensor<?x?x4xf32>
func.func @f(%x: tensor<?x?x8xf32>, %w: tensor<4x8xf32>, %c: !t, %position: tensor<?x4xf32>) -> !t {
  %start = linalg.broadcast ins(%position : tensor<?x4xf32>) outs(%c : !t) dimensions = [0]
  %y = linalg.contract indexing_maps = [affine_map<(b, s, n, k) -> (b, s, k)>, affine_map<(b, s, n, k) -> (n, k)>,
                                        affine_map<(b, s, n, k) -> (b, s, n)>]
      ins(%x, %w : tensor<?x?x8xf32>, tensor<4x8xf32>) outs(%start : !t) -> !t
  return %y : !t
}

// -----

// A transpose needs elements of other tiles, so it and what follows it are a second kernel.
// CHECK-LABEL: func.func @layer
// CHECK:         "gemmc.gemm"
// CHECK-NOT:       math.tanh
// CHECK:         linalg.generic
// CHECK:           tensor.extract
// CHECK:           arith.mulf
// CHECK:           math.tanh
!t = tensor<4x4xf32>
func.func @f(%a: !t, %b: !t, %c: !t) -> !t {
  %sum = linalg.matmul ins(%a, %b : !t, !t) outs(%c : !t) -> !t
  %turned = linalg.transpose ins(%sum : !t) outs(%c : !t) permutation = [1, 0]
  %scaled = arith.mulf %turned, %a : !t
  %y = math.tanh %scaled : !t
  return %y : !t
}

// -----

// A slice that is broadcast is read where it lies. Its rows are 16 apart, and it starts 8 in.
// CHECK-LABEL: func.func @layer
// CHECK-NOT:     tensor.extract_slice
// CHECK:         %[[FLAT:.*]] = tensor.collapse_shape %arg0
// CHECK:         linalg.generic
// CHECK:           arith.muli %{{.*}}, %c16
// CHECK:           arith.addi %{{.*}}c8
// CHECK:           tensor.extract %[[FLAT]]
!t = tensor<3x2x8xf32>
func.func @f(%x: tensor<3x16xf32>, %by: !t) -> !t {
  %high = tensor.extract_slice %x[0, 8] [3, 8] [1, 1] : tensor<3x16xf32> to tensor<3x8xf32>
  %twice = linalg.broadcast ins(%high : tensor<3x8xf32>) outs(%by : !t) dimensions = [1]
  %y = arith.mulf %twice, %by : !t
  return %y : !t
}

// -----

// A wide transpose is turned in registers, which is far quicker than to gather it for the sum.
// CHECK-LABEL: func.func @layer
// CHECK:         linalg.generic {{.*}}tensor<1x24x16xf32>
// CHECK:         linalg.generic
// CHECK-NOT:       tensor.extract
// CHECK:           arith.addf
!t = tensor<16x24xf32>
func.func @f(%x: tensor<24x16xf32>, %other: !t) -> !t {
  %turned = linalg.transpose ins(%x : tensor<24x16xf32>) outs(%other : !t) permutation = [1, 0]
  %y = arith.addf %turned, %other : !t
  return %y : !t
}
