// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=extract-kernels" --tile-cache="mc=12 nc=32 kc=8" --run \
// RUN:   | FileCheck %s --check-prefix=BLOCKED
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=extract-kernels" --tile-cache="mc=12 nc=32 kc=99" --run \
// RUN:   | FileCheck %s --check-prefix=WHOLE
// RUN: gemmc-opt %s --set-target="target=avx2" --normalize-contractions --select-instruction --bufferize \
// RUN:   --tile-cache="mc=5 nc=7 kc=3" --run | FileCheck %s --check-prefix=BARE

// Activations are widened once for a block of rows, and the epilogue follows the last of K.
// BLOCKED-LABEL: func.func private @gemm_
// BLOCKED:         scf.for
// BLOCKED:           arith.extf
// BLOCKED:           scf.for %{{.*}} = %c0 to %c80 step %c32
// BLOCKED:             linalg.fill {{.*}} outs(%[[SUMS:[^ ]*]] :
// BLOCKED:             scf.for %{{.*}} = %c0 to %c21 step %c8
// BLOCKED:               "gemmc.gemm"({{.*}}, %[[SUMS]]) (
// BLOCKED:               }) {accumulates,
// BLOCKED-NEXT:        }
// BLOCKED:             linalg.generic
// BLOCKED:               arith.addf

// With K whole, the GEMM keeps its epilogue.
// WHOLE:     scf.for %{{.*}} = %c0 to %c80 step %c32
// WHOLE-NOT:   scf.for
// WHOLE:       "gemmc.gemm"
// WHOLE:         arith.addf
// WHOLE-NEXT:    "gemmc.yield"

// A GEMM with no epilogue and unpacked weights tiles too. Nc is rounded up to a register tile.
// BARE:      scf.for %{{.*}} = %c0 to %c77 step %c16
// BARE:        scf.for %{{.*}} = %c0 to %c21 step %c3
// BARE:          "gemmc.gemm"
func.func @f(%a: tensor<?x21xf16>, %b: tensor<21x77xf16> {gemmc.role = "constant"}, %c: tensor<?x77xf32>)
    -> tensor<?x77xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x21xf16>, tensor<21x77xf16>) outs(%c : tensor<?x77xf32>) -> tensor<?x77xf32>
  return %y : tensor<?x77xf32>
}
