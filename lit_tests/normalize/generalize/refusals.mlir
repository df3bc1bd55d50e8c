// This pass refuses nothing of its own, and has no options.
// RUN: not gemmc-opt %s --generalize="deep=1" 2>&1 | FileCheck %s
// CHECK: error: generalize has no option 'deep'; it has none
