// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=tile-registers" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=lower-contraction" --run -o %t

// Of 200 rows, the 2 that whole tiles leave over decode the panel, and keep it for the 33 tiles of 6.
// CHECK-LABEL: func.func private @gemm_
// CHECK:         %[[WIDE:.*]] = memref.alloc() : memref<1x16x16x2xi16>
// CHECK-NOT:     "gemmc.decode"
// CHECK:         "gemmc.micro_kernel"({{.*}}, %[[WIDE]])
// CHECK:           (memref<2x32xi16
// CHECK:         scf.for {{.*}} to %c33
// CHECK:           "gemmc.micro_kernel"(%{{[^,]*}}, %[[WIDE]],
// CHECK:             (memref<6x32xi16
func.func @f(%x: tensor<200x32xi8>, %w: tensor<32x16xi8> {gemmc.role = "constant"},
             %c: tensor<200x16xi32>) -> tensor<200x16xi32> {
  %y = linalg.matmul ins(%x, %w : tensor<200x32xi8>, tensor<32x16xi8>) outs(%c : tensor<200x16xi32>) -> tensor<200x16xi32>
  return %y : tensor<200x16xi32>
}
