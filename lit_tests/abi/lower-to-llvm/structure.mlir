// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=lower-to-llvm" --run \
// RUN:   | FileCheck %s

// Floats are spelled as their bits, and bf16 is carried as integers.
// CHECK:     llvm.mlir.global {{.*}}(dense<[16256, 16384, 16448]> : tensor<3xi16>)
// CHECK-NOT:   llvm.mlir.constant({{.*}}f32
// CHECK:       llvm.intr.masked.load {{.*}} -> vector<8xi16>
// CHECK-NOT:   llvm.mlir.constant({{.*}}f32
// CHECK:     llvm.func @layer(
func.func @f(%x: tensor<3xbf16>) -> tensor<3xbf16> {
  %steps = arith.constant dense<[1.0, 2.0, 3.0]> : tensor<3xbf16>
  %sum = arith.addf %x, %steps : tensor<3xbf16>
  %y = math.tanh %sum : tensor<3xbf16>
  return %y : tensor<3xbf16>
}
