// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=lower-contraction" --run \
// RUN:   | FileCheck %s --check-prefix=AVX2
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx512-vnni threads=2 until=lower-contraction" \
// RUN:   | FileCheck %s --check-prefix=VNNI
// RUN: %if avx512vnni %{ gemmc-opt %s --gemmc-pipeline="target=avx512-vnni threads=2 until=lower-contraction" --run %}

// AVX2: arith.extsi {{.*}} : vector<16xi8> to vector<16xi16>
// AVX2: llvm.call_intrinsic "llvm.x86.avx2.pmadd.wd"
// VNNI: llvm.call_intrinsic "llvm.x86.avx512.vpdpbusd.512"
// K = 11 ends three bytes into a group.
// VNNI: vector.maskedload {{.*}} vector<4xi8>
func.func @f(%a: tensor<3x11xi8>, %b: tensor<11x16xi8>, %c: tensor<3x16xi32>) -> tensor<3x16xi32> {
  %y = linalg.matmul ins(%a, %b : tensor<3x11xi8>, tensor<11x16xi8>) outs(%c : tensor<3x16xi32>) -> tensor<3x16xi32>
  return %y : tensor<3x16xi32>
}
