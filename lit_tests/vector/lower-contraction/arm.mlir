// RUN: gemmc-opt %s --gemmc-pipeline="target=neon-dot threads=1 until=lower-contraction" | FileCheck %s --check-prefix=DOT
// RUN: gemmc-opt %s --gemmc-pipeline="target=neon-i8mm threads=1 until=lower-contraction" | FileCheck %s --check-prefix=MMLA
// RUN: gemmc-opt %s --gemmc-pipeline="target=neon-i8mm threads=1 emulate=true until=lower-contraction" --run

// One load of a row serves four steps, each of which picks its group from the register.
// DOT: scf.for
// DOT:   vector.shuffle {{.*}} [0, 0, 0, 0] : vector<4xi32>
// DOT:   llvm.call_intrinsic "llvm.aarch64.neon.sdot"
// DOT:   vector.shuffle {{.*}} [3, 3, 3, 3] : vector<4xi32>

// Two rows are zipped into the 2x8 matrices of two steps.
// MMLA: scf.for
// MMLA:   vector.shuffle {{.*}} [0, 2] : vector<2xi64>
// MMLA:   vector.shuffle {{.*}} [1, 3] : vector<2xi64>
// MMLA:   llvm.call_intrinsic "llvm.aarch64.neon.smmla"
func.func @f(%a: tensor<4x67xi8>, %b: tensor<67x16xi8> {gemmc.role = "constant"}, %c: tensor<4x16xi32>)
    -> tensor<4x16xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<4x67xi8>, tensor<67x16xi8>)
      outs(%c : tensor<4x16xi32>) -> tensor<4x16xi32>
  return %y : tensor<4x16xi32>
}
