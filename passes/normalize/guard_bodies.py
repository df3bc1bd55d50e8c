"""Makes every body safe to run on any data, and has the call fail where it would not have been.

                                               %fault = the greatest of linalg.generic ins(%ids) { id >= 100 }
    linalg.generic ins(%ids) {                 cf.assert (%fault != 1), "an index of 'take' is outside..."
      tensor.extract %table[id, column]   ->   linalg.generic ins(%ids) {
    }                                            tensor.extract %flat[select(id < 100, id, 0) * 64 + column]
                                               }

A read outside its tensor, a division of integers by zero and a `cf.assert` are all checked so. The check has only the
loops that it depends on. Since nothing in the body can then fail, both sides of an `scf.if` are computed.
"""

from ..core.sizes import Size, difference, product
from ..ir.annotations import argument_notes, note_floors, result_notes, retype
from ..ir.attributes import read_attribute
from ..ir.base import Pass, erase_dead_ops
from ..ir.gather import looked_up
from ..ir.generics import Read, reduction
from ..ir.index import Index, select, values
from ..ir.lookups import is_below
from ..ir.mlir import (
    ancestors,
    arith,
    assertion,
    before,
    body_of,
    clone,
    find_all,
    functions,
    ir,
    linalg,
    move_here,
    name_of,
    refuse,
    replace,
    scf,
    source_name,
    tensor,
    users,
)
from ..ir.ordering import needed_for, operations_of
from ..ir.scalars import constant, integer_type
from ..ir.shapes import Shapes
from ..ir.strided import Reader, Strided
from ..ir.structured import generic, indexing_maps, inline_body, is_elementwise, loops_in
from ..machine.formats import FORMATS

_DIVISIONS = (
    arith.DivSIOp,
    arith.DivUIOp,
    arith.RemSIOp,
    arith.RemUIOp,
    arith.FloorDivSIOp,
    arith.CeilDivSIOp,
    arith.CeilDivUIOp,
)
_COUNTING = linalg.IndexOp | arith.IndexCastOp | arith.AddIOp | arith.ConstantOp
_Compare = arith.CmpIPredicate


class GuardBodies(Pass):
    """Check reads, divisions and assertions ahead of each body, and make the body itself harmless."""

    def run(self, module: ir.Module) -> None:
        for function in functions(module):
            risky = list(filter(_may_fail, find_all(function, tensor.ExtractOp, scf.IfOp, "cf.assert", *_DIVISIONS)))
            if not risky:
                continue
            shapes, outermost = Shapes(function), set(operations_of(function))
            for op in dict.fromkeys(next(each for each in (op, *ancestors(op)) if each in outermost) for op in risky):
                if isinstance(op, linalg.GenericOp):
                    _Guard(op, shapes).emit()
                elif isinstance(op, _DIVISIONS) and shapes.known(op.result) is None:
                    raise refuse(op, "may divide by zero, which gemmc checks only in the body of a linalg op")
                elif len(op.regions):
                    raise refuse(op, "may fail in its body, which gemmc checks only in a linalg op")
            note_floors(notes := argument_notes(function), shapes.facts.floors)
            retype(function, notes, result_notes(function))
            erase_dead_ops(module)


def _may_fail(op: ir.OpView) -> bool:
    if isinstance(op, _DIVISIONS):
        divisor = op.rhs.owner
        if isinstance(divisor, ir.Block) and isinstance(divisor.owner, linalg.GenericOp):
            divisor = divisor.owner.operands[op.rhs.arg_number].owner
        return not isinstance(divisor, arith.ConstantOp) or getattr(divisor.value, "value", 0) in (0, -1)
    return not isinstance(op, tensor.ExtractOp) or (len(op.indices) > 0 and not looked_up(op.result))


class _Guard:
    def __init__(self, op: linalg.GenericOp, shapes: Shapes) -> None:
        self.op, self.shapes, self.loops = op, shapes, shapes.loops(op)
        self.faults: list[tuple[ir.Value, str]] = []  # each condition in the body that is one, and its message

    def emit(self) -> None:
        self._visit(body_of(self.op), None)
        if not self.faults:
            return
        with before(self.op):
            flags = self._flags()
            flags = self.shapes.reshape(flags, (1, product(self.shapes.of(flags))))
            worst = reduction(
                self.shapes,
                (1, 1),
                "s32",
                [0, None],
                {"flag": Read(flags, [0, 1], FORMATS["s32"], "s32")},
                lambda most, flag: arith.maxui(most, flag),
            )
            number = tensor.extract(worst, values([0, 0]))
            for count, (_, message) in enumerate(reversed(self.faults), 1):
                assertion(arith.cmpi(_Compare.ne, number, constant(number.type, count)), message)

    def _visit(self, block: ir.Block, is_reached: ir.Value | None) -> None:
        for inner in list(block.operations):
            with before(inner):
                if isinstance(inner, scf.IfOp):
                    self._flatten(inner, is_reached)
                elif isinstance(inner, scf.ForOp):
                    count = len(self.faults)
                    self._visit(inner.body, is_reached)
                    if len(self.faults) > count:
                        raise refuse(inner, "has a read, a division or an assertion that cannot be checked ahead of it")
                elif name_of(inner) == "cf.assert":
                    self._require(inner.operands[0], is_reached, read_attribute(inner, "msg"))
                    inner.erase()
                elif isinstance(inner, _DIVISIONS) and _may_fail(inner):
                    self._guard_division(inner, is_reached)
                elif isinstance(inner, tensor.ExtractOp) and _may_fail(inner):
                    self._guard_read(inner, is_reached)

    def _require(self, holds: ir.Value, is_reached: ir.Value | None, message: str) -> None:
        fails = _negated(holds)
        self.faults.append((fails if is_reached is None else arith.andi(is_reached, fails), message))

    def _flatten(self, op: scf.IfOp, is_reached: ir.Value | None) -> None:
        sides = []
        for region, condition in zip(op.regions, (op.condition, _negated(op.condition)), strict=True):
            for block in region.blocks:
                self._visit(block, condition if is_reached is None else arith.andi(is_reached, condition))
                *inner, end = block.operations
                move_here(inner)
                sides.append(list(end.operands))
        replace(op, [arith.select(op.condition, *pair) for pair in zip(*sides, strict=True)])

    def _guard_division(self, op: ir.OpView, is_reached: ir.Value | None) -> None:
        type = op.result.type
        is_sound = arith.cmpi(_Compare.ne, op.rhs, constant(type, 0))
        if name_of(op).endswith("si"):
            lowest = constant(type, -(1 << getattr(type, "width", 64) - 1))
            fits = arith.ori(
                arith.cmpi(_Compare.ne, op.lhs, lowest), arith.cmpi(_Compare.ne, op.rhs, constant(type, -1))
            )
            is_sound = arith.andi(is_sound, fits)
        self._require(is_sound, is_reached, f"'{source_name(self.op)}' divides an integer by zero, or overflows")
        op.operands[1] = arith.select(is_sound, op.rhs, constant(type, 1))

    def _guard_read(self, read: tensor.ExtractOp, is_reached: ir.Value | None) -> None:
        shape, position = self.shapes.of(read.tensor), []
        with before(self.op):
            reader, extents = _reader_of(read.tensor, self.shapes), list(map(self.shapes.index, shape))
        for index, size, extent in zip(read.indices, shape, extents, strict=True):
            stop = self._stop_of(index)
            if stop is None or (spare := difference(size, stop)) is None or spare < 0:
                name, is_inside = source_name(self.op), is_below(index, extent)
                self._require(is_inside, is_reached, f"an index of '{name}' is outside an axis of size {size}")
                self.shapes.facts.require(size, 1, f"the tensor that '{name}' indexes")
                index = select(is_inside, index, 0)
            position.append(Index(index))
        replace(read, [reader(position)])

    def _stop_of(self, index: ir.Value) -> Size | None:
        """Returns a size that an integer, read as unsigned, is always below."""
        op = index.owner
        if isinstance(op, linalg.IndexOp):
            return self.loops[op.dim.value]
        if isinstance(op, arith.ConstantOp):
            return op.value.value + 1 if op.value.value >= 0 else None
        if isinstance(op, arith.IndexCastOp) and isinstance(index.type, ir.IndexType):
            return self._stop_of(op.operands[0])
        if not isinstance(op, arith.MinUIOp):
            return None
        is_cast = isinstance(bound := op.rhs.owner, arith.IndexCastOp) and op.rhs.type == integer_type(64)
        if not is_cast or (last := self.shapes.known(bound.operands[0])) is None:
            return self._stop_of(op.rhs)
        self.shapes.facts.require(last + 1, 1, f"the tensor that '{source_name(self.op)}' indexes")  # or it would wrap
        return last + 1

    def _flags(self) -> ir.Value:
        """Emits a tensor that is 0 where nothing fails, and otherwise highest for what fails first."""
        op, block = self.op, body_of(self.op)
        needed = needed_for((fails for fails, _ in self.faults), block)
        if any(each in needed for each in list(block.arguments)[len(op.inputs) :]):
            raise refuse(op, "has a read, a division or an assertion that depends on its own result")
        inner = [each for each in block.operations if not needed.isdisjoint(each.results)]
        used = [at for at in range(len(op.inputs)) if block.arguments[at] in needed]
        maps, rank = [indexing_maps(op)[at] for at in used], len(self.loops)
        counted = {counter.dim.value for each in inner for counter in find_all(each, linalg.IndexOp)}
        named = {loop for map in maps for loop in loops_in(map)}
        shape = tuple(size if loop in counted | named else 1 for loop, size in enumerate(self.loops))

        def body(*scalars: ir.Value) -> list[ir.Value]:
            mapping = {block.arguments[at]: scalar for at, scalar in zip(used, scalars, strict=False)}
            for each in inner:
                clone(each, mapping)
            flag = constant(integer_type(32), 0)
            for count, (fails, _) in enumerate(reversed(self.faults), 1):
                flag = arith.select(mapping[fails], constant(flag.type, count), flag)
            return [flag]

        flags = self.shapes.empty(shape, integer_type(32))
        result = generic([op.inputs[at] for at in used], [flags], [*maps, ir.AffineMap.get_identity(rank)], body).result
        return self.shapes.record(result, shape)


def _reader_of(table: ir.Value, shapes: Shapes) -> Reader:
    """Computes the elements of a table that only counts. Importers look an index up in one to have it checked."""
    op = table.owner
    if is_elementwise(op) and not op.inputs and len(op.results) == table.type.rank == 1:
        *steps, _ = body_of(op).operations
        if all(isinstance(each, _COUNTING) for each in steps) and not users(body_of(op).arguments[0]):
            return lambda position: inline_body(op, {}, position.__getitem__)[0]
    return Strided.of(table, shapes).reader(shapes)


def _negated(condition: ir.Value) -> ir.Value:
    return arith.xori(condition, constant(condition.type, 1))
