// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512-bf16 until=lower-contraction" \
// RUN:   | FileCheck %s
// RUN: %if avx512bf16 %{ gemmc-opt %s --gemmc-pipeline="target=avx512-bf16 until=lower-contraction" --run %}

// CHECK: scf.for
// CHECK:   vector.load {{.*}} vector<32xbf16>
// CHECK:   vector.load {{.*}} vector<2xbf16>
// CHECK:   llvm.call_intrinsic "llvm.x86.avx512bf16.dpbf16ps.512"
// K is odd: the last step reads one activation, not a pair.
// CHECK: vector.maskedload {{.*}} vector<2xbf16>
func.func @f(%a: tensor<6x9xbf16>, %b: tensor<9x64xbf16> {gemmc.role = "constant"}, %c: tensor<6x64xf32>)
    -> tensor<6x64xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<6x9xbf16>, tensor<9x64xbf16>) outs(%c : tensor<6x64xf32>) -> tensor<6x64xf32>
  return %y : tensor<6x64xf32>
}
