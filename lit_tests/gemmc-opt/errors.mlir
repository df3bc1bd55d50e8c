// RUN: not gemmc-opt %s --tile-cash 2>&1 | FileCheck %s --check-prefix=PASS
// PASS: gemmc-opt: error: unknown pass 'tile-cash'; did you mean tile-cache?
// RUN: not gemmc-opt %s --split-input-fil 2>&1 | FileCheck %s --check-prefix=FLAG
// FLAG: error: unknown flag --split-input-fil; did you mean --split-input-file?
// RUN: not gemmc-opt %s --mlir-pass-statistics 2>&1 | FileCheck %s --check-prefix=THEIRS
// THEIRS: error: unsupported flag --mlir-pass-statistics
// RUN: not gemmc-opt %s --zzz 2>&1 | FileCheck %s --check-prefix=NEITHER
// NEITHER: error: --zzz is neither a flag nor a pass
// RUN: not gemmc-opt %s --tile-cache="mc=0" 2>&1 | FileCheck %s --check-prefix=VALUE
// VALUE: gemmc-opt: error: tile-cache: the option mc must be a whole number from 1
// RUN: not gemmc-opt %s --gemmc-pipeline="target=z80" 2>&1 | FileCheck %s --check-prefix=TARGET
// TARGET: gemmc-opt: error: unknown target 'z80'
// RUN: not gemmc-opt %s --pass-pipeline="builtin.module(cse" 2>&1 | FileCheck %s --check-prefix=BRACKETS
// BRACKETS: do not match
// RUN: not gemmc-opt %s.missing 2>&1 | FileCheck %s --check-prefix=FILE
// FILE: gemmc-opt: error: {{.*}}.missing: No such file or directory

// A failure leaves the output file as it was.
// RUN: echo untouched > %t
// RUN: not gemmc-opt %s --emit=asm -o %t 2>&1 | FileCheck %s --check-prefix=EARLY
// RUN: grep untouched %t
// EARLY: errors.mlir:{{[0-9]+}}:{{[0-9]+}}: error: '{{.*}}' is not in the LLVM dialect
func.func @f(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>)
    -> tensor<4x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>) -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
