"""How an op of the dialect `gemmc` is declared, and what the ops have in common.

To MLIR they are unregistered ops, which its passes leave alone. IRDL, by which Python could register them, requires all
the operands of a list to have one type. So a class declares each op, and `verify` checks them.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from ..core.errors import Error
from ..ir.attributes import from_attribute, read_attribute, to_attribute
from ..ir.buffers import subview
from ..ir.index import Index, Span
from ..ir.mlir import inline, ir, once, refuse, register_operation, remembered
from ..ir.scalars import element_of
from ..ir.structured import Body, extract, footprint, inner_axes, maps_attribute

M, N, K = range(3)  # the loops of a product. Those of a batch are outside them, and are numbered below 0.

Readers = dict[str, Callable[[Any], Any]]  # for each attribute, what makes a Python value of its plain data

_SEGMENTS = "operandSegmentSizes"

# The bindings look for a dialect's module each time that they wrap one of its ops, until they find one.
sys.modules["torch_mlir.dialects.gemmc"] = sys.modules[__name__]


class Op(ir.OpView):
    """A subclass names the op, its operands, its attributes and its regions. Operands and regions become properties."""

    DIALECT_NAMESPACE = "gemmc"
    OPERATION_NAME: ClassVar[str]
    OPERANDS: ClassVar[tuple[str, ...]]  # a name that ends in * is a list
    REQUIRED: ClassVar[Readers] = {}  # attributes
    OPTIONAL: ClassVar[Readers] = {}
    REGIONS: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        register_operation(Op)(cls)
        for position, name in enumerate(cls.OPERANDS):
            setattr(cls, name.rstrip("*"), property(partial(cls._operand, position=position)))
        for position, name in enumerate(cls.REGIONS):
            setattr(cls, name, property(partial(lambda at, op: op.regions[at], position)))

    def _operand(self, position: int) -> Any:
        return self.segments()[position][slice(None) if self.OPERANDS[position].endswith("*") else 0]

    @classmethod
    def create(
        cls, segments: Sequence[Sequence[ir.Value]], mapped: Sequence["Operand"] = (), results: Sequence[ir.Type] = ()
    ) -> Self:
        """Emits the op, with the maps of those of its operands that are `mapped`."""
        attributes = {_SEGMENTS: ir.DenseI32ArrayAttr.get(list(map(len, segments)))} if len(segments) > 1 else {}
        attributes |= {"maps": maps_attribute([each.map for each in mapped])} if mapped else {}
        operands = list(itertools.chain(*segments))
        return ir.Operation.create(cls.OPERATION_NAME, results, operands, attributes, regions=len(cls.REGIONS)).opview

    def segments(self) -> list[list[ir.Value]]:
        """Returns the operands, in the lists that `OPERANDS` names."""
        operands, counts = iter(self.operands), self.attributes[_SEGMENTS] if len(self.OPERANDS) > 1 else [None]
        return [list(itertools.islice(operands, count)) for count in counts]

    def read(self) -> dict[str, Any]:
        """Returns the declared attributes that it has, as Python values."""
        readers, present = self.REQUIRED | self.OPTIONAL, self.attributes
        return {name: _read(readers[name], present[name]) for name in present if name in readers}

    def write(self, record: object) -> None:
        """Sets each declared attribute to the record's field of that name. It removes one that is None or False."""
        for name in self.REQUIRED | self.OPTIONAL:
            write_attribute(self, name, getattr(record, name))

    def faults(self) -> Iterator[str]:
        """Yields what is wrong with the op. Only the first is asked for, so a check may rely on earlier ones."""
        segments = self.segments()
        are_single = all(len(each) == 1 for name, each in zip(self.OPERANDS, segments, strict=True) if "*" not in name)
        if not are_single or (sum(map(len, segments)), len(self.regions)) != (len(self.operands), len(self.REGIONS)):
            yield f"must have the operands ({', '.join(self.OPERANDS)}) and the regions ({', '.join(self.REGIONS)})"
        yield from (f"needs the attribute '{name}'" for name in self.REQUIRED if name not in self.attributes)


@remembered
def _read(reader: Callable[[Any], Any], attribute: ir.Attribute) -> Any:
    return reader(from_attribute(attribute))


class YieldOp(Op):
    OPERATION_NAME = "gemmc.yield"
    OPERANDS = ("values*",)


def verify(ops: Iterable[Op]) -> None:
    """Refuses the first of those ops that has a fault."""
    for op in ops:
        try:
            fault = next(op.faults(), None)
        except KeyError as error:
            fault = f"is malformed: {error} is missing, or is no name that it knows"
        except (Error, LookupError, TypeError, ValueError, AttributeError) as error:
            fault = f"is malformed: {error if isinstance(error, Error | ValueError) else repr(error)}"
        if fault:
            raise refuse(op, fault)


class Operand(NamedTuple):
    """One of which a region gets an element."""

    value: ir.Value
    map: ir.AffineMap  # from the region's loops to that element

    def part(self, loops: Sequence[Span]) -> "Operand":
        return Operand(extract(self.value, footprint(self.map, loops)), self.map)

    def of_product(self, position: Mapping[int, Index]) -> "Operand":
        """Returns a GEMM's parameter at that position of the loops outside M, N and the blocks."""
        outer = [axis for axis in inner_axes(self.map, 3) if axis is not None and axis < 0]
        view = subview(self.value, [*map(position.get, outer), *[None] * (self.value.type.rank - len(outer))])
        inner = ir.AffineMap.get(3, 0, [ir.AffineDimExpr.get(max(loop, 0)) for loop in range(3 - self.map.n_dims, 3)])
        own = [each.compose(inner) for each in list(self.map.results)[len(outer) :]]
        return Operand(view, ir.AffineMap.get(3, 0, own))


def with_maps(values: Iterable[ir.Value], op: ir.OpView) -> tuple[Operand, ...]:
    maps = read_attribute(op, "maps", ())
    return tuple(Operand(value, map.value) for value, map in zip(values, maps, strict=True))


def elements_of(operands: Iterable[Operand]) -> list[ir.Type]:
    return [element_of(each.value) for each in operands]


def body_in(region: ir.Region) -> Body | None:
    """Returns a function that emits a copy of the region's ops. The region must outlive it."""
    return partial(inline, region.blocks[0]) if len(region.blocks) else None


def fill_region(region: ir.Region, body: Body | None, types: Sequence[ir.Type]) -> None:
    if body:
        with ir.InsertionPoint(block := region.blocks.append(*types)):
            YieldOp.create([body(*block.arguments)])


def write_attribute(op: ir.OpView, name: str, value: Any) -> None:
    """Writes a flag as a unit attribute, a record as its `to_fields()`, and a format as its name."""
    if value is not None and value is not False and value != ():
        op.attributes[name] = ir.UnitAttr.get() if value is True else _attribute_of(value)
    elif name in op.attributes:
        del op.attributes[name]


def _attribute_of(value: Any) -> ir.Attribute:
    fields = value.to_fields() if hasattr(value, "to_fields") else getattr(value, "name", value)
    return once(("attribute", repr(fields)), partial(to_attribute, fields))


def region_faults(name: str, region: ir.Region, taken: Sequence[ir.Type], given: Sequence[ir.Type] | None) -> list[str]:
    """Checks a region's types. `given` is None for one that may yield any one float."""
    if not len(region.blocks):
        return []
    block, *others = region.blocks
    if others or [each.type for each in block.arguments] != list(taken):
        return [f"needs its {name} to be one block that takes ({', '.join(map(str, taken))})"]
    ends = list(block.operations)[-1:]
    yielded = [each.type for end in ends if isinstance(end, YieldOp) for each in end.operands]
    if yielded != given and (given is not None or [isinstance(each, ir.FloatType) for each in yielded] != [True]):
        return [f"needs its {name} to yield ({'a float' if given is None else ', '.join(map(str, given))})"]
    return []


def map_faults(operands: Iterable[Operand], loops: int) -> Iterable[str]:
    for value, map in operands:
        if (map.n_dims, map.n_symbols, len(map.results)) != (loops, 0, value.type.rank):
            yield f"has the map {map}, which does not lead from {loops} loops to {value.type}"
