// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=2 until=bufferize" --run \
// RUN:   | FileCheck %s

// The only temporary is the tile of sums, and nothing is copied.
// CHECK:      func.func @layer({{.*}} %arg3: memref<?x48xf32> {{.*}}gemmc.role = "output"{{.*}}) {
// CHECK-NOT:    memref.copy
// CHECK:        memref.alloc(%{{.*}}) {{.*}} : memref<?x16xf32>
// CHECK-NOT:    memref.copy
// CHECK-NOT:    memref.alloc
// CHECK:        return
func.func @f(%a: tensor<?x8xf32>, %b: tensor<8x48xf32> {gemmc.role = "constant"}, %c: tensor<?x48xf32>)
    -> tensor<?x48xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x48xf32>) outs(%c : tensor<?x48xf32>) -> tensor<?x48xf32>
  return %y : tensor<?x48xf32>
}
