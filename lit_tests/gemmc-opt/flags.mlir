// Standard input, -o, and upstream's passes among gemmc's, in the order given.
// RUN: gemmc-opt --gemmc-pipeline="target=avx2 threads=1 until=bufferize" -tile-cache="mc=2 nc=16 kc=4" --decompose \
// RUN:   --convert-linalg-to-loops -o %t < %s
// RUN: FileCheck %s --check-prefix=LOOPS < %t
// RUN: gemmc-opt %s --run --pass-pipeline="builtin.module(gemmc-pipeline{target=avx2 threads=1 until=bufferize}, \
// RUN:   tile-cache{mc=2 nc=16 kc=4}, decompose, func.func(convert-linalg-to-loops))" \
// RUN:   | FileCheck %s --check-prefix=LOOPS
// LOOPS:     step %c4
// LOOPS-NOT: {{gemmc.gemm|linalg.generic}}
// LOOPS:     arith.mulf

// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2" --emit=llvm | FileCheck %s --check-prefix=LLVM
// LLVM: define void @layer(ptr
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512" --emit=asm | FileCheck %s --check-prefix=ASM
// ASM: vfmadd231ps {{.*}}%zmm

// RUN: gemmc-opt %s --generalize --cse --mlir-print-ir-after-all --mlir-timing -o %t 2>&1 \
// RUN:   | FileCheck %s --check-prefix=DUMPS
// DUMPS: IR Dump After Generalize (generalize)
// DUMPS: linalg.generic
// DUMPS: IR Dump After Cse (cse)
// DUMPS: Execution time report
// DUMPS: %)  generalize
// DUMPS: %)  Total

// RUN: gemmc-opt %s --mlir-print-op-generic | FileCheck %s --check-prefix=GENERIC
// GENERIC: "linalg.matmul"(
func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x16xf32>, %c: tensor<?x16xf32>)
    -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x16xf32>) outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
