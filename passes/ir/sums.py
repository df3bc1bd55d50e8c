"""What a contraction and a convolution share: the body `sum + a * b`, and the value that the sums start from."""

from collections.abc import Sequence

from ..machine.formats import Format
from .mlir import arith, body_of, ir, linalg, math, tensor, terminator
from .reshapes import behind_reshapes
from .scalars import add, convert, element_of, is_integer, multiply, unwiden, widen
from .shapes import Shapes
from .structured import axes_of, generic, is_structured, projection


def contract(operands: Sequence[ir.Value], maps: Sequence[ir.AffineMap], formats: Sequence[Format]) -> linalg.GenericOp:
    """Emits `sums += lhs * rhs`, over the loops that do not index the sums."""

    def body(a: ir.Value, b: ir.Value, total: ir.Value) -> list[ir.Value]:
        return [add(total, multiply(widen(a, formats[0], total.type), widen(b, formats[1], total.type)))]

    return generic(operands[:2], operands[2:], maps, body, set(range(maps[0].n_dims)) - set(axes_of(maps[2])))


def why_no_product(op: ir.OpView) -> str | None:
    """Returns why a reduction's body is nothing that a GEMM computes, if that is so."""
    if len(op.operands) != 3 or len(op.results) != 1 or (formats := factor_formats(op)) is None:
        return "its body is not `sum + a * b`"
    sums = str(element_of(op.operands[2]))
    if sums not in ("f32", "bf16", "f16", "i32") or any(each.bits > (8 if each.is_integer else 32) for each in formats):
        return f"no instruction sums {formats[0]} x {formats[1]} in {sums}"
    return None


def accumulator_of(op: ir.OpView) -> str:
    return "s32" if is_integer(op.operands[2]) else "f32"


def add_and_round(sums: ir.Value, axes: list[int], addend: ir.Value | None, old: ir.Value, shapes: Shapes) -> ir.Value:
    """Emits the value of `old`: the sums in its order of axes, plus what it started from, in its type."""
    shape, addends = shapes.of(old), [] if addend is None else [addend]

    def body(total: ir.Value, *rest: ir.Value) -> list[ir.Value]:
        total = add(total, convert(rest[0], total.type)) if addends else total
        return [convert(total, element_of(old))]

    maps = [projection(len(shape), axes), *[ir.AffineMap.get_identity(len(shape))] * (len(addends) + 1)]
    return shapes.record(generic([sums, *addends], [shapes.empty(shape, element_of(old))], maps, body).result, shape)


def factors_of(op: ir.OpView) -> list[ir.Value]:
    """Returns a and b, if the body ends in `sum + a * b`."""
    total, last = list(body_of(op).arguments)[-1], terminator(op).operands[0].owner
    if isinstance(last, math.FmaOp) and last.c == total:
        return [last.a, last.b]
    if not isinstance(last, arith.AddFOp | arith.AddIOp) or total not in (last.lhs, last.rhs):
        return []
    term = last.rhs if last.lhs == total else last.lhs
    term = (term.owner.operands[0] if isinstance(term.owner, arith.ExtFOp) else term).owner
    return list(term.operands) if isinstance(term, arith.MulFOp | arith.MulIOp) else []


def factor_formats(op: ir.OpView) -> list[Format] | None:
    """Returns the formats of a and b, if the body is `sum + a * b` of two inputs, widened at most."""
    found, inputs = dict(map(unwiden, factors_of(op))), list(body_of(op).arguments)[:-1]
    formats = [format for format in map(found.get, inputs) if format]
    return formats if len(formats) == len(inputs) == 2 else None


def is_zero(value: ir.Value) -> bool:
    """Zeros, or `tensor.empty`, whose contents may be anything and so may be zero."""
    producer = behind_reshapes(value).owner
    if isinstance(producer, arith.ConstantOp) and not isinstance(value.type, ir.ShapedType):
        return bool(producer.value.value == 0)
    if not is_structured(producer) or len(producer.results) != 1:
        return isinstance(producer, tensor.EmptyOp)
    yielded = terminator(producer).operands[0]
    if yielded.owner == body_of(producer):
        yielded = producer.operands[yielded.arg_number]
    return not isinstance(yielded.type, ir.ShapedType) and is_zero(yielded)
