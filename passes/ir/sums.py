"""What a contraction and a convolution share: the body `sum + a * b`, and the value that the sums start from."""

from collections.abc import Sequence

from ..machine.formats import Format
from .mlir import arith, body_of, ir, linalg, math, refuse, tensor, terminator
from .reshapes import behind_reshapes
from .scalars import add, convert, element_of, is_integer, multiply, unwiden, widen
from .shapes import Shapes
from .structured import axes_of, generic, is_structured, projection


def contract(operands: Sequence[ir.Value], maps: Sequence[ir.AffineMap], formats: Sequence[Format]) -> linalg.GenericOp:
    """Emits `sums += lhs * rhs`, over the loops that do not index the sums."""

    def body(a: ir.Value, b: ir.Value, total: ir.Value) -> list[ir.Value]:
        return [add(total, multiply(widen(a, formats[0], total.type), widen(b, formats[1], total.type)))]

    return generic(operands[:2], operands[2:], maps, body, set(range(maps[0].n_dims)) - set(axes_of(maps[2])))


def accumulator_of(op: ir.OpView, formats: list[Format]) -> str:
    sums = op.operands[2]
    if str(element_of(sums)) not in ("f32", "bf16", "f16", "i32") or any(f.is_integer and f.bits > 8 for f in formats):
        raise refuse(op, "must multiply floats or 8-bit integers, and sum them in f32, bf16, f16 or i32")
    return "s32" if is_integer(sums) else "f32"


def add_and_round(sums: ir.Value, axes: list[int], addend: ir.Value | None, old: ir.Value, shapes: Shapes) -> ir.Value:
    """Emits the value of `old`: the sums in its order of axes, plus what it started from, in its type."""
    shape, addends = shapes.of(old), [] if addend is None else [addend]

    def body(total: ir.Value, *rest: ir.Value) -> list[ir.Value]:
        total = add(total, convert(rest[0], total.type)) if addends else total
        return [convert(total, element_of(old))]

    maps = [projection(len(shape), axes), *[ir.AffineMap.get_identity(len(shape))] * (len(addends) + 1)]
    return shapes.record(generic([sums, *addends], [shapes.empty(shape, element_of(old))], maps, body).result, shape)


def factor_formats(op: ir.OpView) -> list[Format] | None:
    """Returns the formats of a and b, if the body is `sum + a * b`."""
    a, b, total, *others = body_of(op).arguments
    last = terminator(op).operands[0].owner
    if isinstance(last, math.FmaOp) and last.c == total:
        term = last
    elif isinstance(last, arith.AddFOp | arith.AddIOp) and total in (last.lhs, last.rhs):
        term = last.rhs if last.lhs == total else last.lhs
        term = (term.owner.operands[0] if isinstance(term.owner, arith.ExtFOp) else term).owner
    else:
        return None
    if others or not (term is last or isinstance(term, arith.MulFOp | arith.MulIOp)):
        return None
    found = dict(map(unwiden, list(term.operands)[:2]))
    formats = [format for format in (found.get(a), found.get(b)) if format]
    return formats if len(formats) == 2 else None


def is_zero(value: ir.Value) -> bool:
    """Zeros, or `tensor.empty`, whose contents may be anything and so may be zero."""
    producer = behind_reshapes(value).owner
    if not is_structured(producer) or len(producer.results) != 1:
        return isinstance(producer, tensor.EmptyOp)
    yielded = terminator(producer).operands[0]
    if yielded.owner == body_of(producer):
        yielded = producer.operands[yielded.arg_number]
    is_scalar_constant = isinstance(yielded.owner, arith.ConstantOp) and not isinstance(yielded.type, ir.ShapedType)
    return is_scalar_constant and yielded.owner.value.value == 0
