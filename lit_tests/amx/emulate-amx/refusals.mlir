// RUN: gemmc-opt %s --set-target="target=amx emulate=true" --emulate-amx --verify-diagnostics

func.func @f(%a: memref<1024xi8>, %i: index) {
  // expected-error @below {{has a stride of its own, which is not emulated}}
  %t = x86.amx.tile_load %a[%i], %i : memref<1024xi8> into !x86.amx.tile<16x64xi8>
  return
}
