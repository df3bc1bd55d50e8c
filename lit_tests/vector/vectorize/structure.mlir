// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=vectorize" --split-input-file --run \
// RUN:   | FileCheck %s

// CHECK-LABEL: func.func private @rows_
// CHECK:         scf.for %{{.*}} = %c0 to %c16 step %c8
// CHECK:           vector.load
// CHECK:           math.tanh {{.*}} : vector<8xf32>
// CHECK:           vector.store
// CHECK:         vector.maskedload
// CHECK:         vector.store {{.*}}, vector<3xf32>
// CHECK-NOT:     linalg.
func.func @f(%x: tensor<?x19xf32>) -> tensor<?x19xf32> {
  %y = math.tanh %x : tensor<?x19xf32>
  return %y : tensor<?x19xf32>
}

// -----

// Whole vectors need no tail.
// CHECK-LABEL: func.func private @rows_
// CHECK-NOT:     vector.masked
func.func @f(%x: tensor<?x24xf32>) -> tensor<?x24xf32> {
  %y = math.tanh %x : tensor<?x24xf32>
  return %y : tensor<?x24xf32>
}

// -----

// CHECK-LABEL: func.func private @rows_
// CHECK:         vector.gather
!t = tensor<7x7xf32>
func.func @f(%x: !t) -> !t {
  %turned = linalg.transpose ins(%x : !t) outs(%x : !t) permutation = [1, 0]
  %y = arith.addf %turned, %x : !t
  return %y : !t
}

// -----

// Every other element, as an interleaved rotary embedding takes them, is a shuffle of two loads.
// CHECK-LABEL: func.func private @rows_
// CHECK-NOT:     vector.gather
// CHECK:         vector.shuffle
// CHECK-NOT:     vector.gather
func.func @f(%x: tensor<3x64xf32>) -> tensor<3x32xf32> {
  %odd = tensor.extract_slice %x[0, 1] [3, 32] [1, 2] : tensor<3x64xf32> to tensor<3x32xf32>
  return %odd : tensor<3x32xf32>
}
