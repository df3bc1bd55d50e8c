// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=expand-fp8" --run \
// RUN:   | FileCheck %s

// CHECK-LABEL: func.func private @rows_
// CHECK:         arith.bitcast {{.*}} : vector<8xf8E4M3FN> to vector<8xi8>
// CHECK:         arith.extf {{.*}} : vector<8xf16> to vector<8xf32>
// CHECK-NOT:     arith.truncf
// CHECK:         arith.bitcast {{.*}} : vector<8xi8> to vector<8xf8E4M3FN>
func.func @f(%x: tensor<?x9xf8E4M3FN>) -> tensor<?x9xf8E4M3FN> {
  %wide = arith.extf %x : tensor<?x9xf8E4M3FN> to tensor<?x9xf32>
  %squared = arith.mulf %wide, %wide : tensor<?x9xf32>
  %y = arith.truncf %squared : tensor<?x9xf32> to tensor<?x9xf8E4M3FN>
  return %y : tensor<?x9xf8E4M3FN>
}
