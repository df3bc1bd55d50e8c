"""The declarations of gemmc's ops, with their verifiers. `docs/architecture.md` has a table of them."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from ..ir.attributes import read_attribute
from ..ir.index import Index
from ..ir.mlir import DYNAMIC, find_all, ir
from ..ir.scalars import element_of, integer_type, type_of
from ..machine.blocking import takes_denormals
from ..machine.choices import Choice, Plan, Schedule
from ..machine.encodings import WORD_BITS, Encoding
from ..machine.formats import FORMATS
from .attention import AttentionOp
from .base import K, M, N, Op, Readers, map_faults, region_faults, verify, with_maps
from .lazy_rows import LazyRowsOp

GROUP = "gemmc.group"  # on any op: those with the same number are one kernel

_BATCH = "abcdefghijopqrstuv"


class Loops(NamedTuple):
    """The loop that walks each axis of a GEMM's operands. It is written as an einsum is: `amk,ank->man`."""

    lhs: tuple[int, ...] = (M, K)
    rhs: tuple[int, ...] = (N, K)
    sums: tuple[int, ...] = (M, N)

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = re.split(",|->", text)
        letters = _BATCH[: max(map(len, parts)) - 2] + "mnk"
        for part, own in itertools.zip_longest(parts, ("mk", "kn", "mn"), fillvalue=""):
            is_known = set(own) <= set(part) <= {*letters[:-3], *own}
            if not (is_known and len(set(part)) == len(part) and part[-1:] in own):
                raise ValueError(f"its loops must be an einsum such as 'mk,nk->mn' or 'amk,akn->amn', not {text!r:.60}")
        return cls(*(tuple(letters.index(letter) + 3 - len(letters) for letter in part) for part in parts))

    def matrix(self, sizes: Sequence[Any], product: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Returns the shape of the sums as one matrix, from the sizes of the batch, M, N and K."""
        rows, extents = self.sums.index(M) + 1, [sizes[axis - 3] for axis in self.sums]
        return product(extents[:rows]), product(extents[rows:])

    def to_fields(self) -> str:
        letters = _BATCH[: max(map(len, self)) - 2] + "mnk"
        return "{},{}->{}".format(*("".join(letters[axis - 3] for axis in axes) for axes in self))


def _flag(_: object) -> bool:
    return True


_OF_CODES: Readers = {"activations": FORMATS.__getitem__, "encoding": Encoding.from_fields}


class GemmOp(Op):
    """A product with all that is fused to it. `gemm.py` defines its meaning."""

    OPERATION_NAME = "gemmc.gemm"
    OPERANDS = "lhs", "rhs", "parameters*", "inputs*", "sizes*", "place*", "gathering*", "outputs*"
    REQUIRED = _OF_CODES | {"loops": Loops.parse, "accumulator": FORMATS.__getitem__}
    OPTIONAL = (
        {"id": int, "block": int, "adds": int, "windows": dict, "transient": tuple, "instances": tuple}
        | dict.fromkeys(("accumulates", "scales_weights", "fresh_rows", "cached", "resident", "chooses"), _flag)
        | {"plan": Plan.from_fields, "staged": FORMATS.__getitem__, "panels": Encoding.from_fields}
        | {"schedule": Schedule.from_fields, "choice": Choice.from_fields, "last_columns": int}
    )
    REGIONS = "decode", "rescale", "epilogue"

    def arguments(self, has_rescale: bool) -> list[list[ir.Type]]:
        """Returns the types that each of its regions takes."""
        _, _, parameters, inputs, *_, outputs = ([element_of(each) for each in segment] for segment in self.segments())
        f32, partial, index = type_of("f32"), type_of(read_attribute(self, "accumulator")), ir.IndexType.get()
        total = f32 if has_rescale else partial
        return [[f32, *parameters], [partial, *parameters, f32], [index, index, total, *inputs, *outputs]]

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        (lhs,), (rhs,), parameters, inputs, sizes, place, gathering, outputs = self.segments()
        fields, results = self.read(), [each.type for each in self.results]
        loops, encoding, has_block = fields["loops"], fields["encoding"], fields.get("block", 0) > 0
        kind = ir.RankedTensorType if results else ir.MemRefType
        if not all(isinstance(each.type, kind) for each in (lhs, rhs, *parameters, *inputs, *outputs)):
            yield "must have tensors and results, or memrefs and no result"
        if not outputs or results not in ([], [each.type for each in outputs]):
            yield "must have outputs and, on tensors, a result of the same type for each"
        if len(sizes) != len(loops.sums) + 1 or loops.sums[-1] != N:
            yield "needs a size for each loop, and sums whose last axis is N"
        if len(place) not in (4, 6) or not all(isinstance(each.type, ir.IndexType) for each in (*sizes, *place)):
            yield "must have sizes and a place that are indices: four for the place, and two for any slice of K"
        chooses = "chooses" in fields
        if (
            chooses != (len(loops.rhs) > len(loops.sums))
            or len(loops.lhs) > len(loops.sums)
            or ("adds" in fields) > chooses
        ):
            yield "needs choices just if only its weights have a leading axis, and may add rows only then"
        if chooses and [(each.type.rank, str(element_of(each))) for each in gathering] != [(2, "i32")]:
            yield "must have its choices as a matrix of i32"
        static = [None, *(Index(each).static for each in (*sizes[:-2], place[0], sizes[-1]))]
        if "windows" not in fields:
            yield from _shape_faults("activations", lhs, [static[axis - 3] for axis in loops.lhs])
        if encoding.layout:
            yield from _panel_faults(rhs, encoding, [static[axis - 3] for axis in loops.rhs[:-2]] + [None])
        else:
            yield from _shape_faults("weights", rhs, [static[axis - 3] for axis in loops.rhs])
        if not (encoding.is_sub_byte or encoding.layout) and element_of(rhs) != type_of(encoding.codes):
            yield f"has weights of {element_of(rhs)}, which do not hold {encoding}"
        is_held = element_of(lhs).width >= fields["activations"].bits or "winograd" in fields.get("windows", ())
        if not is_held or fields["accumulator"].name not in ("f32", "s32"):
            yield "must have activations that hold their format, and sum in f32 or s32"
        operands = with_maps((*parameters, *inputs), self)
        yield from map_faults(operands[: len(parameters)], len(sizes) + chooses)
        yield from map_faults(operands[len(parameters) :], 2)
        decode, rescale, epilogue = (len(region.blocks) for region in self.regions)
        if (decode and rescale) or bool(decode or rescale) != has_block or (parameters and not has_block):
            yield "needs a block with a decode or a rescale, one of those with parameters, and never both"
        taken = self.arguments(bool(rescale))
        yield from region_faults("decode", self.decode, taken[0], None)
        yield from region_faults("rescale", self.rescale, taken[1], taken[1][-1:])
        yield from region_faults("epilogue", self.epilogue, taken[2], [element_of(each) for each in outputs])
        if any(each.type.rank != 2 for each in outputs) or not (epilogue or taken[2][2:3] == taken[2][3:]):
            yield "must write matrices and, with no epilogue, only one, of the type of its sums"
        if not set(fields.get("transient", ())) <= set(range(len(outputs))):
            yield "has a transient output that it does not have"


class MicroKernelOp(Op):
    """A product whose sums fit in registers. `micro_kernel.py` reads it."""

    OPERATION_NAME = "gemmc.micro_kernel"
    OPERANDS = "lhs", "panel", "parameters*", "sums", "height", "depth", "ahead*", "wide*"
    REQUIRED = _OF_CODES | {"plan": Plan.from_fields}
    OPTIONAL: ClassVar[Readers] = dict.fromkeys(("accumulates", "cached", "in_turn", "denormals"), _flag)
    OPTIONAL |= dict.fromkeys(("block", "ahead_bits", "run_ahead", "streams", "only_columns"), int)
    REGIONS = ("rescale",)

    def faults(self) -> Iterator[str]:
        yield from itertools.chain(super().faults(), _tensor_faults(self))
        fields, height, depth = self.read(), Index(self.height), Index(self.depth)
        instruction, (rows, columns) = fields["plan"].instruction, fields["plan"].tile
        if (height.upper_bound or rows + 1) > rows:
            yield f"must be known to have at most the {rows} rows of its register tile"
        if not type_of(fields["activations"]) == element_of(self.lhs) == ir.Type.parse(instruction.operand):
            yield f"needs activations of {instruction.operand}"
        yield from _shape_faults("activations", self.lhs, [height.static, depth.static])
        yield from _shape_faults("sums", self.sums, [height.static, columns])
        yield from _planned_panel_faults(self, fields["plan"], fields["encoding"])
        f32, partial, has_block = type_of("f32"), ir.Type.parse(instruction.accumulator), fields.get("block", 0) > 0
        if bool(len(self.rescale.blocks)) != has_block or len(self.ahead) not in (0, 3):
            yield "needs a block just if it has a rescale, and three operands or none for what lies ahead"
        for wide in self.wide:
            yield from _shape_faults("decoded weights", wide, [1, None, columns, instruction.group])
            if len(self.wide) > 1 or element_of(wide) != element_of(self.lhs) or instruction.on_tiles:
                yield f"can keep only one panel, of the {instruction.operand} that it has decoded in vector registers"
        if "only_columns" in fields and fields["only_columns"] not in instruction.narrower_than(columns):
            yield f"cannot multiply only {fields['only_columns']} of its {columns} columns with {instruction.name}"
        if fields.get("denormals") and not takes_denormals(fields["encoding"], columns, fields.get("block", 0)):
            yield "has no blocks of codes that it can multiply as denormals"
        if element_of(self.sums) != (f32 if has_block else partial):
            yield f"has sums of {element_of(self.sums)}, which {instruction.name} does not give"
        yield from region_faults("rescale", self.rescale, [partial, *map(element_of, self.parameters), f32], [f32])


class DecodeOp(Op):
    """The decoding of one panel into a buffer. `micro_kernel.py` reads it."""

    OPERATION_NAME = "gemmc.decode"
    OPERANDS = "panel", "parameters*", "wide"
    REQUIRED: ClassVar[Readers] = {"plan": Plan.from_fields, "encoding": Encoding.from_fields}
    OPTIONAL: ClassVar[Readers] = {"block": int}
    REGIONS = ("decode",)

    def faults(self) -> Iterator[str]:
        yield from itertools.chain(super().faults(), _tensor_faults(self))
        plan = (fields := self.read())["plan"]
        yield from _planned_panel_faults(self, plan, fields["encoding"])
        yield from _shape_faults("result", self.wide, [1, None, plan.tile[1], plan.instruction.group])
        operand = ir.Type.parse(plan.instruction.operand)
        if element_of(self.wide) != operand or bool(len(self.decode.blocks)) != (fields.get("block", 0) > 0):
            yield f"must write {operand}, and needs a block just if it has a decode"
        yield from region_faults("decode", self.decode, [type_of("f32"), *map(element_of, self.parameters)], [operand])


def verify_dialect(module: ir.Module) -> None:
    verify(find_all(module, GemmOp, MicroKernelOp, DecodeOp, AttentionOp, LazyRowsOp))


def _tensor_faults(op: ir.OpView) -> Iterator[str]:
    return ("is on tensors; run bufferize first" for each in op.operands if isinstance(each.type, ir.RankedTensorType))


def _planned_panel_faults(op: ir.OpView, plan: Plan, encoding: Encoding) -> Iterator[str]:
    if encoding != encoding.packed(plan.tile[1], plan.instruction.group):
        yield f"needs weights that are packed for {plan.instruction.name}, in panels of {plan.tile[1]}"
    yield from _panel_faults(op.panel, encoding, [1])
    yield from map_faults(with_maps(op.parameters, op), 3)


def _panel_faults(weights: ir.Value, encoding: Encoding, leading: Sequence[int | None]) -> Iterator[str]:
    assert encoding.layout is not None
    columns, group, fields = encoding.layout
    yield from _shape_faults(
        "weights", weights, [*leading, None, *((encoding.words * columns, 1) if fields else (columns, group))]
    )
    if element_of(weights) != (integer_type(WORD_BITS) if fields else type_of(encoding.codes)):
        yield f"has weights of {element_of(weights)}, which do not hold packed {encoding}"


def _shape_faults(name: str, value: ir.Value, expected: Sequence[int | None]) -> Iterator[str]:
    differ = (b is not None and a not in (b, DYNAMIC) for a, b in zip(value.type.shape, expected, strict=True))
    if value.type.rank != len(expected) or any(differ):
        yield f"has {name} of {value.type}, where its sizes call for {'x'.join(str(each or '?') for each in expected)}"
