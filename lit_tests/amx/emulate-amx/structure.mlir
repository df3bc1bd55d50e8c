// RUN: gemmc-opt %s --gemmc-pipeline="target=amx threads=1 emulate=true until=emulate-amx" --run --split-input-file \
// RUN:   | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=amx threads=1 until=emulate-amx" | FileCheck %s --check-prefix=REAL
// RUN: gemmc-opt %s --set-target="target=amx emulate=true" --gemmc-pipeline="emulate=false until=emulate-amx" \
// RUN:   | FileCheck %s --check-prefix=REAL

// CHECK-NOT: x86.amx
// CHECK:     memref.alloca() : memref<16x16xf32>
// CHECK-NOT: x86.amx
// CHECK:     arith.mulf {{.*}} vector<32xf32>
// CHECK-NOT: x86.amx
// REAL:      x86.amx.tile_mulf
func.func @f(%a: tensor<?x69xbf16>, %b: tensor<69x40xbf16> {gemmc.role = "constant"}, %c: tensor<?x40xf32>)
    -> tensor<?x40xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x69xbf16>, tensor<69x40xbf16>)
      outs(%c : tensor<?x40xf32>) -> tensor<?x40xf32>
  return %y : tensor<?x40xf32>
}
