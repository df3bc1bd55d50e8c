// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=slide-windows" --run | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1 until=hoist-constants" -o %t
// RUN: not gemmc-opt %t --slide-windows 2>&1 | FileCheck %s --check-prefix=TENSORS

// A line's 10 windows are two runs of 5. Each line of the kernel has 6 pixels and 2 weights for them.
// CHECK-LABEL:    func.func private @rows_
// CHECK:            memref.alloc() : memref<5x56xf32>
// CHECK:            linalg.generic {{.*}}["parallel"]}
// CHECK:              %{{.*}}:5 = scf.for
// CHECK-COUNT-10:       math.fma
// CHECK-NEXT:           scf.yield
// CHECK:            linalg.generic {{.*}}["parallel", "parallel"]}
// CHECK-NOT:          scf.for
// TENSORS: error: {{.*}}run bufferize first
func.func @f(%x: tensor<?x5x11x40xf32>, %w: tensor<3x2x40xf32> {gemmc.role = "constant"},
             %c: tensor<?x3x10x40xf32>) -> tensor<?x3x10x40xf32> {
  %y = linalg.depthwise_conv_2d_nhwc_hwc ins(%x, %w : tensor<?x5x11x40xf32>, tensor<3x2x40xf32>)
      outs(%c : tensor<?x3x10x40xf32>) -> tensor<?x3x10x40xf32>
  return %y : tensor<?x3x10x40xf32>
}
