// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=expand-math" --split-input-file --run \
// RUN:   | FileCheck %s

// CHECK-LABEL: func.func private @rows_
// CHECK-NOT:     math.exp
// CHECK:         math.fma {{.*}} : vector<16xf32>
// CHECK-NOT:     math.exp
func.func @f(%x: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %y = math.exp %x : tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// CHECK-LABEL: func.func private @rows_
// CHECK-NOT:     math.erf
// CHECK:         math.fma {{.*}} : vector<16xf32>
// CHECK-NOT:     math.erf
func.func @f(%x: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %y = math.erf %x : tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// CHECK-LABEL: func.func private @rows_
// CHECK-NOT:     math.tanh
// CHECK:         math.fma {{.*}} : vector<16xf32>
// CHECK-NOT:     math.tanh
func.func @f(%x: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %y = math.tanh %x : tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}

// -----

// AVX2 has no bf16: it is widened by a shift, computed in f32, and rounded by integers.
// CHECK-LABEL: func.func private @rows_
// CHECK:         arith.shli
// CHECK:         math.absf {{.*}} : vector<8xf32>
// CHECK-NOT:     arith.truncf
// CHECK:         arith.trunci
func.func @f(%x: tensor<?x16xbf16>) -> tensor<?x16xbf16> {
  %y = math.absf %x : tensor<?x16xbf16>
  return %y : tensor<?x16xbf16>
}
