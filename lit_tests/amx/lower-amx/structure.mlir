// RUN: gemmc-opt %s --gemmc-pipeline="target=amx threads=1 emulate=true until=lower-amx" --run --split-input-file \
// RUN:   | FileCheck %s

// CHECK-LABEL:   func.func private @gemm_
// CHECK:           scf.execute_region no_inline
// CHECK-COUNT-4:     x86.amx.tile_zero : !x86.amx.tile<16x16xf32>
// CHECK:             scf.for
// CHECK-COUNT-4:       x86.amx.tile_mulf {{.*}} !x86.amx.tile<16x32xbf16>, !x86.amx.tile<16x32xbf16>
// CHECK:               scf.yield
// The last 5 of K go through buffers of zeros.
// CHECK:             vector.maskedload {{.*}} vector<32xbf16>
// CHECK-COUNT-4:     x86.amx.tile_mulf
// CHECK-COUNT-4:     x86.amx.tile_store
// CHECK-NOT:       x86.amx.tile_
func.func @f(%a: tensor<32x69xbf16>, %b: tensor<69x32xbf16> {gemmc.role = "constant"}, %c: tensor<32x32xf32>)
    -> tensor<32x32xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<32x69xbf16>, tensor<69x32xbf16>)
      outs(%c : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %y : tensor<32x32xf32>
}

// -----

// Up to 16 rows take two tiles.
// CHECK-LABEL:   func.func private @gemm_
// CHECK-COUNT-2:   x86.amx.tile_muli {{.*}} !x86.amx.tile<16x64xi8>, !x86.amx.tile<16x64xi8>
// CHECK-NOT:       x86.amx.tile_muli
func.func @f(%a: tensor<9x128xi8>, %b: tensor<128x20xi8> {gemmc.role = "constant"}, %c: tensor<9x20xi32>)
    -> tensor<9x20xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<9x128xi8>, tensor<128x20xi8>)
      outs(%c : tensor<9x20xi32>) -> tensor<9x20xi32>
  return %y : tensor<9x20xi32>
}

// -----

// Codes that are given with each call are packed, then decoded.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         x86.amx.tile_mulf
func.func @f(%a: tensor<?x70xbf16>, %b: tensor<70x40xi8>, %c: tensor<?x40xf32>)
    -> tensor<?x40xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x70xbf16>, tensor<70x40xi8>)
      outs(%c : tensor<?x40xf32>) -> tensor<?x40xf32>
  return %y : tensor<?x40xf32>
}
