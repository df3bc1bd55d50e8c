// RUN: not gemmc-opt %s --split-input-file --verify-diagnostics 2>&1 | FileCheck %s

// CHECK-NOT: 'met'
// expected-error-re @+1 {{custom op '{{[a-z]+}}' is unknown}}
met

// -----

// CHECK: diagnostics.mlir:10:1: error: expected error "never comes" was not produced
// expected-error @below {{never comes}}
module {}

// -----

// CHECK: diagnostics.mlir:16:1: error: unexpected error: custom op 'surprise' is unknown
surprise
