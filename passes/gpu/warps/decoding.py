"""A GEMM's decode on one weight in f32, or on two neighbours in a register of two 16-bit floats.

On a GPU, setting a float's low bits beats converting an integer. That gives the code plus a bias, which the
subtraction of the zero point takes away too.
"""

from collections.abc import Sequence

from ...dialect.gemm import Gemm
from ...ir.attributes import mark
from ...ir.index import Index
from ...ir.mlir import arith, clone, ir, repeat, vector
from ...ir.packing import value_of
from ...ir.scalars import PAIRED, constant, type_of
from ...machine.encodings import WORD_BITS, Encoding
from ..ir.accesses import joined

_FIELDS = {"f32": (23, 127), "f16": (10, 15), "bf16": (7, 127)}  # the bits of a mantissa, and an exponent's bias


def decoded(gemm: Gemm, k: int, operands: Sequence[Sequence[ir.Value]]) -> ir.Value:
    """Emits weight `k` of a word, and the next if there are two `operands`: each one's word, and its parameters."""
    [block] = gemm.op.decode.blocks
    (code, *scalars), (*ops, end) = block.arguments, block.operations
    element = type_of("f32") if len(operands) == 1 else end.operands[0].type
    type = element if len(operands) == 1 else ir.VectorType.get([len(operands)], element)

    codes = {code, *(op.result for op in ops if code in op.operands and op.result.type == element != code.type)}
    varying = set(codes)
    for op in ops:
        if varying.intersection(op.operands):
            varying.add(op.result)
    steady = [op for op in ops if op.result not in varying]
    terms = [each for op in ops if op.result in varying for each in op.operands if each not in varying]
    parameters = [tuple(own) for _, *own in operands]  # which a pair shares, unless a group ends between them
    apart = {own: repeat(steady, dict(zip(scalars, own, strict=True)), terms) for own in dict.fromkeys(parameters)}
    known = {term: joined([apart[own][at] for own in parameters]) for at, term in enumerate(terms)}

    def paired(value: ir.Value) -> ir.Value:
        if len(operands) > 1:
            mark(value.owner, PAIRED)
            value.set_type(type)
        return value

    biased, bias = _with_bias(operands[0][0], k, gemm.encoding, type)
    known |= dict.fromkeys(codes, biased if bias is None else paired(arith.subf(biased, bias)))
    has_small_bias = bias is not None and isinstance(bias.owner, arith.ConstantOp)  # else their sum could be rounded
    for op in (op for op in ops if op.result in varying - codes):
        if has_small_bias and isinstance(op, arith.SubFOp) and op.lhs in codes:
            known[op.result] = paired(arith.subf(biased, paired(arith.addf(bias, known[op.rhs]))))
        else:
            paired(clone(op, known).result)
    return known[end.operands[0]]


def _with_bias(word: ir.Value, k: int, encoding: Encoding, type: ir.Type) -> tuple[ir.Value, ir.Value | None]:
    """Emits a float, or a pair of them, that is the code plus a bias; and that bias."""
    if not encoding.is_integer:
        return value_of([word], Index(k), encoding, type), None
    format, [piece] = encoding.codes, encoding.pieces(k)
    element = type.element_type if isinstance(type, ir.VectorType) else type
    mantissa, exponent_bias = _FIELDS[str(element)]

    def as_floats(bits: ir.Value, mask: int, flipped: int) -> ir.Value:
        mask, flipped = (sum(each << at for at in range(0, WORD_BITS, element.width)) for each in (mask, flipped))
        bits = arith.xori(arith.andi(bits, constant(word.type, mask)), constant(word.type, flipped))
        if type == element:
            return arith.bitcast(type, bits)
        return vector.bitcast(type, vector.broadcast(ir.VectorType.get([1], word.type), bits))

    # Several codes fit the mantissa as they lie, and share a shift.
    within = piece.shift % max(mantissa // format.bits * format.bits, format.bits)
    bits = arith.shrui(word, constant(word.type, piece.shift - within))
    exponent = exponent_bias + mantissa - within << mantissa
    if format.bits > mantissa:  # a signed byte's top bit doubles the bias, and so counts as -128
        return as_floats(bits, (1 << mantissa) - 1, exponent), as_floats(bits, 1 << mantissa, exponent)
    # Flipping the top bit of a signed code adds half of its range.
    biased = as_floats(bits, (1 << format.bits) - 1 << within, exponent | -format.low << within)
    return biased, constant(type, 2 ** (mantissa - within) - format.low)
