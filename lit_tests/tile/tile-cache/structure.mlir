// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pass-destinations" --tile-cache="mc=12 nc=32 kc=8" --run \
// RUN:   | FileCheck %s --check-prefix=BLOCKED
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=pass-destinations" --tile-cache="mc=12 nc=32 kc=99" --run \
// RUN:   | FileCheck %s --check-prefix=WHOLE
// RUN: gemmc-opt %s --tile-cache="mc=5 nc=7 kc=3" --run | FileCheck %s --check-prefix=BARE

// Activations are widened once for a block of rows, and the epilogue follows the last of K.
// BLOCKED-LABEL: func.func @layer(
// BLOCKED:         scf.for
// BLOCKED:           arith.extf
// BLOCKED:           scf.for %{{.*}} = %c0 to %c80 step %c32
// BLOCKED:             linalg.fill
// BLOCKED:             scf.for %{{.*}} = %c0 to %c21 step %c8
// BLOCKED:               gemmc.plan
// BLOCKED:               scf.yield
// BLOCKED:             gemmc.epilogue

// WHOLE:     scf.for %{{.*}} = %c0 to %c80 step %c32
// WHOLE-NOT:   scf.for
// WHOLE:       gemmc.epilogue

// BARE:      scf.for %{{.*}} = %c0 to %c77 step %c7
// BARE:        scf.for %{{.*}} = %c0 to %c21 step %c3
// BARE:          linalg.matmul
func.func @f(%a: tensor<?x21xf16>, %b: tensor<21x77xf16> {gemmc.role = "constant"}, %c: tensor<?x77xf32>)
    -> tensor<?x77xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x21xf16>, tensor<21x77xf16>) outs(%c : tensor<?x77xf32>) -> tensor<?x77xf32>
  return %y : tensor<?x77xf32>
}
