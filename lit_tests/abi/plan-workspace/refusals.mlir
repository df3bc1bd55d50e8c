// RUN: gemmc-opt %s --c-signature --plan-workspace --verify-diagnostics

func.func @f(%sizes: memref<index>) {
  %size = memref.load %sizes[] : memref<index>
  // expected-error @below {{has a size with no bound in terms of the function's dynamic sizes}}
  %buffer = memref.alloc(%size) : memref<?xf32>
  return
}
