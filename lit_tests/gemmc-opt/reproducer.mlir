// RUN: gemmc-opt %s --run-reproducer --cse --dump-pass-pipeline --verify-diagnostics 2>&1 | FileCheck %s
// CHECK: builtin.module(func.func(canonicalize{max-iterations=2}),generalize,cse)
// CHECK: linalg.generic
// RUN: echo "module {}" | not gemmc-opt --run-reproducer 2>&1 | FileCheck %s --check-prefix=NONE
// NONE: error: --run-reproducer needs
func.func @f(%a: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %a, %a : tensor<4xf32>
  return %y : tensor<4xf32>
}

{-#
  external_resources: {
    mlir_reproducer: {
      pipeline: "builtin.module(func.func(canonicalize{max-iterations=2}),generalize)",
      disable_threading: true,
      verify_each: true
    }
  }
#-}
