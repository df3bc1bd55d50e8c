// RUN: gemmc-opt %s --gemmc-pipeline="target=host threads=2 until=fold-sizes" --split-input-file --run | FileCheck %s

// The guard against a negative size and the assertion are gone, and the call checks what the second assertion said.
// CHECK-LABEL: func.func @layer(
// CHECK-SAME:    gemmc.floors = {{\[}}["d0", 2, "the assertion 'two rows'"]]
// CHECK-NOT:     {{arith.select|cf.assert|index_cast}}
// CHECK:         tensor.collapse_shape %arg0
func.func @f(%x: tensor<?x4xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i64
  %two = arith.constant 2 : i64
  %four = arith.constant 4 : i64
  %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
  %n = arith.index_cast %rows : index to i64
  %is_negative = arith.cmpi slt, %n, %zero : i64
  %guarded = arith.select %is_negative, %zero, %n : i64
  %has_two = arith.cmpi sge, %guarded, %two : i64
  cf.assert %has_two, "two rows"
  %count = arith.muli %guarded, %four : i64
  %shape = tensor.from_elements %count : tensor<1xi64>
  %flat = tensor.reshape %x(%shape) : (tensor<?x4xf32>, tensor<1xi64>) -> tensor<?xf32>
  return %flat : tensor<?xf32>
}
