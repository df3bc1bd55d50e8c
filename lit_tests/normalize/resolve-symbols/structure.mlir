// RUN: gemmc-opt %s --resolve-symbols | FileCheck %s
// RUN: gemmc-opt %s --gemmc-pipeline="target=avx2 threads=1" --run

// CHECK:      module {
// CHECK-NEXT:   func.func @main(
// CHECK-NEXT:     arith.constant dense<[1.000000e+00, 2.000000e+00]>
// CHECK-NEXT:     arith.constant dense<[3.000000e+00, 4.000000e+00]>
// CHECK-NEXT:     arith.mulf
// CHECK-NEXT:     arith.mulf
// CHECK-NEXT:     return
// CHECK-NEXT:   }
// CHECK-NEXT: }
ml_program.global private mutable @seed(dense<0> : tensor<i64>) : tensor<i64>
ml_program.global private @w(dense_resource<w> : tensor<2xf32>) : tensor<2xf32>
ml_program.global public @v(dense<[3.0, 4.0]> : tensor<2xf32>) : tensor<2xf32>
func.func private @declared()

func.func private @scale(%x: tensor<2xf32>, %by: tensor<2xf32>) -> tensor<2xf32> {
  %y = arith.mulf %x, %by : tensor<2xf32>
  return %y : tensor<2xf32>
}

func.func @other() {
  call @declared() : () -> ()
  return
}

func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
  %w = ml_program.global_load_const @w : tensor<2xf32>
  %v = ml_program.global_load @v : tensor<2xf32>
  %y = call @scale(%x, %w) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %z = call @scale(%y, %v) : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  return %z : tensor<2xf32>
}

{-# dialect_resources: { builtin: { w: "0x040000000000803F00000040" } } #-}
