"""Conversions between formats, and arithmetic that is written once for floats and integers.

All of it works on scalars and on vectors alike.
"""

from ..machine.formats import FORMATS, Format, format_of_type
from .attributes import mark
from .mlir import arith, ir, math, remembered, vector

WIDENINGS = arith.ExtFOp | arith.ExtSIOp | arith.ExtUIOp | arith.SIToFPOp | arith.UIToFPOp
PAIRED = "gemmc.paired"  # on arithmetic that a GPU does on two 16-bit floats as they are
SOFTMAX_TERM = "gemmc.term"  # on such a `math.exp`, which has a shorter expansion


def element_of(value: ir.Value) -> ir.Type:
    return value.type.element_type if isinstance(value.type, ir.ShapedType) else value.type


def like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType.get(value.type.shape, element) if isinstance(value.type, ir.VectorType) else element


@remembered
def type_of(format: Format | str) -> ir.Type:
    return ir.Type.parse(FORMATS[str(format)].type)


def is_integer(value: ir.Value) -> bool:
    return isinstance(element_of(value), ir.IntegerType)


def convert(value: ir.Value, element: ir.Type, is_unsigned: bool = False) -> ir.Value:
    """Converts a float to another float, or an integer to a float or a wider integer."""
    f32 = ir.F32Type.get()
    if element_of(value) == element:
        return value
    if is_integer(value) and isinstance(element, ir.IntegerType):
        return (arith.extui if is_unsigned else arith.extsi)(like(value, element), value)
    if is_integer(value) and element.width == 64:
        return (arith.uitofp if is_unsigned else arith.sitofp)(like(value, element), value)
    if is_integer(value):
        value = (arith.uitofp if is_unsigned else arith.sitofp)(like(value, f32), value)
    elif element_of(value) != f32:
        value = _resized(value, f32)
    return value if element == f32 else _resized(value, element)


def _resized(value: ir.Value, element: ir.Type) -> ir.Value:
    return (arith.extf if element.width > element_of(value).width else arith.truncf)(like(value, element), value)


def widen(stored: ir.Value, format: Format, element: ir.Type) -> ir.Value:
    """Emits the number that the low bits of `stored` stand for in `format`."""
    if element_of(stored).width > format.bits:
        stored = arith.trunci(like(stored, type_of(format)), stored)
    return convert(stored, element, format.is_unsigned)


def unwiden(value: ir.Value) -> tuple[ir.Value, Format | None]:
    """Undoes `widen`: returns the stored value behind any widening, and its format."""
    is_unsigned = False
    while isinstance(value.owner, WIDENINGS):
        source = value.owner.operands[0]
        if _changes_value(value.owner, is_unsigned):
            break
        value, is_unsigned = source, isinstance(value.owner, arith.ExtUIOp | arith.UIToFPOp)
    format = format_of_type(element_of(value), is_unsigned)
    return value.owner.operands[0] if isinstance(value.owner, arith.TruncIOp) and is_sub_byte(value) else value, format


def _changes_value(op: ir.OpView, result_is_read_unsigned: bool) -> bool:
    if isinstance(op, arith.SIToFPOp | arith.UIToFPOp):
        return not isinstance(element_of(op.result), ir.F32Type) and element_of(op.operands[0]).width > 8
    return result_is_read_unsigned and isinstance(op, arith.ExtSIOp)


def is_sub_byte(value: ir.Value) -> bool:
    """Whether it is a code that has a byte to itself in memory, from which it is truncated."""
    return (format := format_of_type(element_of(value))) is not None and format.bits < 8


def add(left: ir.Value, right: ir.Value) -> ir.Value:
    return (arith.addi if is_integer(left) else arith.addf)(left, right)


def subtract(left: ir.Value, right: ir.Value) -> ir.Value:
    return (arith.subi if is_integer(left) else arith.subf)(left, right)


def multiply(left: ir.Value, right: ir.Value) -> ir.Value:
    return (arith.muli if is_integer(left) else arith.mulf)(left, right)


def constant(type: ir.Type, value: float) -> ir.Value:
    """Emits a scalar, or a vector of copies of it."""
    element = type.element_type if isinstance(type, ir.VectorType) else type
    kind = ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr
    scalar = kind.get(element, float(value) if kind is ir.FloatAttr else value)
    return arith.ConstantOp(type, scalar if element == type else ir.DenseElementsAttr.get_splat(type, scalar)).result


def literal_of(value: ir.Value) -> float | None:
    """Returns the number of a scalar constant, or of a broadcast of one."""
    op = value.owner.source.owner if isinstance(value.owner, vector.BroadcastOp) else value.owner
    if not isinstance(op, arith.ConstantOp) or isinstance(op.value, ir.DenseElementsAttr):
        return None
    return float(op.value.value)


def integer_type(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def bytes_of(element: ir.Type) -> int:
    return 8 if isinstance(element, ir.IndexType) else -(-int(element.width) // 8)


def softmax_term(x: ir.Value) -> ir.Value:
    """Emits the `exp` of an x that is not positive, to be added to terms that come to at least 1."""
    return mark(math.ExpOp(x), SOFTMAX_TERM).result
