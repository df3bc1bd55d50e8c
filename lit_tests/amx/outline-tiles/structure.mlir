// RUN: gemmc-opt %s --gemmc-pipeline="target=amx threads=2 emulate=true until=outline-tiles" --run --split-input-file \
// RUN:   | FileCheck %s

// CHECK:     func.func private @[[TASK:gemm_[0-9a-f]+_task0]]_tiles0(
// CHECK:       scf.for
// CHECK:         x86.amx.tile_mulf
// CHECK:     func.func private @[[TASK]](
// CHECK-NOT:   x86.amx
// CHECK:       call @[[TASK]]_tiles0(
// CHECK-NOT:   x86.amx
func.func @f(%a: tensor<40x128xbf16>, %b: tensor<128x256xbf16> {gemmc.role = "constant"}, %c: tensor<40x256xf32>)
    -> tensor<40x256xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<40x128xbf16>, tensor<128x256xbf16>)
      outs(%c : tensor<40x256xf32>) -> tensor<40x256xf32>
  return %y : tensor<40x256xf32>
}
