// RUN: not gemmc-opt %s --expand-kernel-math 2>&1 | FileCheck %s

// CHECK: error: this pass needs a GPU: run set-target with one of gfx90a, gfx942, sm_80, sm_90, opencl first
func.func @f() {
  return
}
