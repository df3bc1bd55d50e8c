"""Turns the elementwise ops that are left (epilogues, decodes, fills) into loops over vectors.

    linalg.generic ins(%sums, %bias) outs(%y) { addf }

    scf.for %row {
      scf.for %column, by 16 { vector.load, vector.load, arith.addf, vector.store }
      scf.if the row has a tail { the same, masked }
    }

The loops stay rolled: the code for an epilogue is emitted once, however large the register tile.
An index that the body computes becomes a broadcast, a plain load or a gather, according to how it
varies along the row.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from .support.annotations import target_of
from .support.base import Pass
from .support.buffers import require_buffers
from .support.index import Index, dim, loop, values
from .support.mlir import (
    arith,
    before,
    body_of,
    clone,
    constant,
    find_all,
    integer_type,
    ir,
    linalg,
    memref,
    refuse,
    scf,
    terminator,
    vector,
)
from .support.structured import axes_of, element_of, indexing_maps, is_elementwise


@dataclass(frozen=True)
class Vectorize(Pass):
    """Vectorize elementwise ops along their innermost loop."""

    needs_target = True

    def run(self, module: ir.Module) -> None:
        lanes = target_of(module).lanes
        for op in find_all(module):
            if isinstance(op, linalg.FillOp) or is_elementwise(op):
                _check(op)
                with before(op):
                    _emit_loops(op, lanes)
                op.erase()


def _check(op: ir.OpView) -> None:
    require_buffers(op)
    maps = indexing_maps(op)
    inner = maps[0].n_dims - 1
    is_rowwise = all(None not in axes_of(map) and inner not in axes_of(map)[:-1] for map in maps)
    identity = ir.AffineMap.get_identity(inner + 1)
    if inner < 0 or not is_rowwise or any(map != identity for map in maps[len(op.inputs) :]):
        raise refuse(op, "does not walk all its operands along their rows; run fuse first")


def _emit_loops(op: ir.OpView, lanes: int) -> None:
    *heights, width = (dim(op.outputs[0], axis) for axis in range(op.outputs[0].type.rank))
    whole = width.round_down(lanes)
    with ExitStack() as nest:
        outer = [nest.enter_context(loop(0, height)).index for height in heights]
        if whole.static != 0:
            with loop(0, whole, lanes) as columns:
                _Body(op, lanes, [*outer, columns.index], None).emit()
        if not width.is_multiple_of(lanes):
            tail = scf.IfOp((whole + 1).at_most(width))
            with ir.InsertionPoint(tail.then_block):
                mask = vector.create_mask(ir.VectorType.get([lanes], integer_type(1)), values([width - whole]))
                _Body(op, lanes, [*outer, whole], mask).emit()
                scf.YieldOp([])


class _Body:
    """One vector's worth of iterations. Each scalar of the body is the same in all lanes, counts up, or varies."""

    def __init__(self, op: ir.OpView, lanes: int, position: list[Index], mask: ir.Value | None) -> None:
        self.op, self.lanes, self.position, self.mask = op, lanes, position, mask
        self.scalars: dict[ir.Value, ir.Value] = {}  # lane 0 of what is uniform or counts up
        self.counting: set[ir.Value] = set()
        self.vectors: dict[ir.Value, ir.Value] = {}

    def emit(self) -> None:
        for scalar, operand, map in zip(
            body_of(self.op).arguments, self.op.operands, indexing_maps(self.op), strict=True
        ):
            if next(iter(scalar.uses), None) is None:
                continue
            indices = values(self.position[axis or 0] for axis in axes_of(map))
            if len(self.position) - 1 in axes_of(map):
                self.vectors[scalar] = self._load(operand, indices)
            else:
                self.scalars[scalar] = (
                    memref.load(operand, indices) if isinstance(operand.type, ir.MemRefType) else operand
                )
        for inner in list(body_of(self.op).operations)[:-1]:
            self._translate(inner)
        # Every load is above every store, which is what lets an output be an input.
        for result, output in zip(terminator(self.op).operands, self.op.outputs, strict=True):
            if self.mask is None:
                vector.store(self._vector(result), output, values(self.position))
            else:
                vector.maskedstore(output, values(self.position), self.mask, self._vector(result))

    def _translate(self, op: ir.OpView) -> None:
        if isinstance(op, linalg.IndexOp):
            self.scalars[op.result] = self.position[op.dim.value].value
            if op.dim.value == len(self.position) - 1:
                self.counting.add(op.result)
            return
        changing = [value for value in op.operands if value in self.counting or not self._has_scalar(value)]
        counts_up = len(changing) == 1 and changing[0] in self.counting
        stays_scalar = not changing or (counts_up and isinstance(op, arith.AddIOp))
        if isinstance(op, memref.LoadOp) and changing:
            self.vectors[op.result] = self._load_indexed(op, counts_up and changing[0] == op.indices[-1])
        elif isinstance(op.result.type, ir.IndexType) and stays_scalar:
            clone(op, self.scalars)
            self.counting.update([op.result] if changing else [])
        elif isinstance(op, memref.LoadOp | arith.ConstantOp):
            clone(op, self.scalars)
        else:
            widened = clone(op, {value: self._vector(value) for value in op.operands})
            widened.result.set_type(self._type(op.result.type))
            self.vectors[op.result] = widened.result

    def _has_scalar(self, value: ir.Value) -> bool:
        return value in self.scalars or value not in self.vectors

    def _vector(self, value: ir.Value) -> ir.Value:
        if value not in self.vectors:
            scalar = self.scalars.setdefault(value, value)
            lanes = vector.broadcast(self._type(value.type), scalar)
            self.vectors[value] = arith.addi(lanes, vector.step(lanes.type)) if value in self.counting else lanes
        return self.vectors[value]

    def _type(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType.get([self.lanes], element)

    def _load(self, buffer: ir.Value, indices: list[ir.Value]) -> ir.Value:
        type = self._type(element_of(buffer))
        if self.mask is None:
            return vector.load(type, buffer, indices)
        return vector.maskedload(type, buffer, indices, self.mask, constant(type, 0))

    def _load_indexed(self, op: memref.LoadOp, is_contiguous: bool) -> ir.Value:
        if len(op.indices) != 1:
            raise refuse(op, "must read a buffer of rank 1 to be vectorized")
        if is_contiguous:
            return self._load(op.memref, [self.scalars[op.indices[0]]])
        type = self._type(op.result.type)
        mask = constant(self._type(integer_type(1)), 1) if self.mask is None else self.mask
        return vector.gather(type, op.memref, values([0]), self._vector(op.indices[0]), mask, constant(type, 0))
