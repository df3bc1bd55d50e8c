// RUN: gemmc-opt %s --tabulate-bytes --verify-diagnostics

#each = affine_map<(i) -> (i)>
func.func @f(%x: memref<8xi8>, %y: memref<8xi8>) {
  // expected-error @below {{is on buffers, where nothing is known to be constant; run this before bufferize}}
  linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel"]} ins(%x : memref<8xi8>) outs(%y : memref<8xi8>) {
  ^bb0(%code: i8, %old: i8):
    linalg.yield %code : i8
  }
  return
}
