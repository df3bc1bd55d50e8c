// RUN: gemmc-opt %s --set-target="target=avx2" --select-instruction --split-input-file --verify-diagnostics

func.func @doubles(%a: tensor<4x8xf64>, %b: tensor<8x16xf64>, %c: tensor<4x16xf64>)
    -> tensor<4x16xf64> {
  // expected-error @below {{multiplies f64 x f64, for which there is no instruction}}
  %y = linalg.matmul ins(%a, %b : tensor<4x8xf64>, tensor<8x16xf64>) outs(%c : tensor<4x16xf64>) -> tensor<4x16xf64>
  return %y : tensor<4x16xf64>
}

// -----

module attributes {gemmc.tuned = {"0" = {instruction = "vfmadd231ps.512", tile = [6, 64]}}} {
func.func @tuned_elsewhere(%a: tensor<4x8xf32>, %b: tensor<8x16xf32>, %c: tensor<4x16xf32>) -> tensor<4x16xf32> {
  // expected-error @below {{is tuned to 'vfmadd231ps.512' in (6, 64), which avx2 cannot run on it}}
  %y = linalg.matmul {gemmc.id = 0} ins(%a, %b : tensor<4x8xf32>, tensor<8x16xf32>) outs(%c : tensor<4x16xf32>)
      -> tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}
}

// -----

func.func @buffers(%a: memref<4x8xf32>, %b: memref<8x16xf32>, %c: memref<4x16xf32>) {
  // expected-error @below {{is on memrefs}}
  linalg.matmul ins(%a, %b : memref<4x8xf32>, memref<8x16xf32>) outs(%c : memref<4x16xf32>)
  return
}
