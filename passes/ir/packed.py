"""Recognizes weights that have been packed, and the note by which a constant says that it is codes.

    %w: tensor<64x256xi8> {gemmc.role = "constant", gemmc.codes = {codes = "u4", layout = [64, 8, 4]}}

Only a code's own bits of each byte count. If the note has a layout, the caller holds the codes packed so already,
perhaps `flipped`, and a layer that packs them in the same way shares that copy.
"""

from typing import NamedTuple

from ..core.integers import round_up
from ..machine.encodings import Encoding
from ..machine.formats import format_of_type
from .attributes import from_attribute, is_marked, read_attribute
from .mlir import arith, body_of, func, ir, linalg, refuse, terminator
from .packing import WORDS, codes_behind, layout_of
from .reshapes import behind_reshapes
from .scalars import element_of
from .structured import indexing_maps, is_copy, is_elementwise


class Packed(NamedTuple):
    source: ir.Value  # with the elements of `shape`, less any that only fill a row's last words
    shape: tuple[int, ...]  # `[..., N, K]`
    encoding: Encoding
    is_flipped: bool = False  # whether the top bit of each code was inverted on the way


def packing_of(packed: ir.Value) -> Packed | None:
    """Says how a value was made, if whole groups of matrices were put into panels or words, or both."""
    packed = behind_reshapes(packed)
    op, layout, source = packed.owner, None, packed
    if is_copy(op) and indexing_maps(op)[0] == ir.AffineMap.get_identity(op.inputs[0].type.rank):
        layout = layout_of(packed, indexing_maps(op)[1])
        source = op.inputs[0] if layout else packed
    if is_marked(words := behind_reshapes(source).owner, WORDS):
        found, codes = Encoding.from_fields(read_attribute(words, WORDS)), codes_behind(words)
        shape = *(source if layout else codes).type.shape[:-1], round_up(codes.type.shape[-1], found.least_group)
        encoding, source = Encoding(found.codes, layout=found.layout), codes
    elif layout and (format := format_of_type(element_of(packed))):
        shape, encoding = tuple(source.type.shape), Encoding(format, layout=layout)
    else:
        return None
    if not encoding.layout or shape[-1] % encoding.layout.group:
        return None
    source, top_bit = behind_reshapes(source), 1 << encoding.bits - 1
    if flipped_bits(source.owner) % (2 * top_bit) == top_bit and len(set(indexing_maps(source.owner))) == 1:
        return Packed(behind_reshapes(source.owner.inputs[0]), shape, encoding, is_flipped=True)
    return Packed(source, shape, encoding)


def flipped_bits(op: ir.OpView) -> int:
    """Returns the bits that an elementwise op inverts, if that is all that it does."""
    if not isinstance(op, linalg.GenericOp) or not is_elementwise(op) or (len(op.inputs), len(op.operands)) != (1, 2):
        return 0
    flip = terminator(op).operands[0].owner
    if not isinstance(flip, arith.XOrIOp) or flip.lhs != body_of(op).arguments[0]:
        return 0
    return (
        flip.rhs.owner.value.value % (1 << flip.rhs.type.width) if isinstance(flip.rhs.owner, arith.ConstantOp) else 0
    )


def known_packing(codes: ir.Value) -> Packed | None:
    """Returns what the note says, of the argument that these codes are but for their shape and their top bit."""
    source = behind_reshapes(codes)
    source = behind_reshapes(source.owner.inputs[0]) if flipped_bits(source.owner) else source
    if not isinstance(source.owner, ir.Block) or not isinstance(function := source.owner.owner, func.FuncOp):
        return None
    if "arg_attrs" not in function.attributes or "gemmc.codes" not in (notes := function.arg_attrs[source.arg_number]):
        return None
    try:
        fields = from_attribute(notes["gemmc.codes"])
        encoding = Encoding.from_fields(fields)
        columns, group, in_a_word = encoding.layout or (1, 1, 0)
        is_packed = encoding == encoding.packed(columns, in_a_word or group) and in_a_word in (0, 1, 2, 4)
        is_sound = encoding.codes.is_code and min(columns, group) > 0 and (is_packed or not encoding.layout)
    except (LookupError, TypeError, ValueError, AttributeError):
        is_sound = False
    if not is_sound or element_of(source).width != 8:
        raise refuse(function, f"has a gemmc.codes on argument {source.arg_number} that is no encoding of its bytes")
    return Packed(source, tuple(source.type.shape), encoding, bool(fields.get("flipped")))
