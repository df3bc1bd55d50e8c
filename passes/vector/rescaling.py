"""A rescale op on the vectors of one register tile. It knows nothing of the formula: it widens the op's body."""

import itertools

from ..dialect.gemm import M, N
from ..ir.buffers import load_vector, merge_inner_axes
from ..ir.index import Index, IndexLike, values
from ..ir.mlir import arith, body_of, clone, ir, memref, terminator, users, vector
from ..ir.structured import axes_of, blocks_in, indexing_maps, indices_at

Place = tuple[IndexLike, int]  # a row, and the first column of a vector


class Rescaler:
    def __init__(self, op: ir.OpView, lanes: int, gives_starts: bool = True) -> None:
        self.op, self.lanes = op, lanes
        self.partial, *parameters, self.total = body_of(op).arguments
        self.maps = dict(zip(parameters, indexing_maps(op)[1:-1], strict=True))
        self.loops: dict[ir.Value, set[int]] = {self.partial: {M, N}, self.total: {M, N}}
        self.buffers: dict[ir.Value, ir.Value] = {}
        for parameter, map in self.maps.items():
            buffer, is_panel = op.operands[parameter.arg_number], N in dict(blocks_in(map))
            self.loops[parameter] = {N} if is_panel else {M} & set(axes_of(map))
            self.buffers[parameter] = merge_inner_axes(buffer) if is_panel else buffer
        for inner in list(body_of(op).operations)[:-1]:
            self.loops[inner.result] = set().union(*(self.loops.get(operand, ()) for operand in inner.operands))

        # What the body first adds to a block's sums costs nothing if the sums start there instead.
        [first, *others] = users(self.partial)
        addends = [each for each in first.operands if each in self.maps] if isinstance(first, arith.AddIOp) else []
        self.addend = addends[0] if gives_starts and addends and not others else None
        self.summed = self.partial if self.addend is None else first.result

    def starts(self, block: Index, places: list[Place]) -> list[ir.Value] | None:
        known: dict[object, ir.Value] = {}
        return None if self.addend is None else [self._vector(self.addend, block, place, known) for place in places]

    def by_column(self, block: Index, columns: range) -> dict[object, ir.Value]:
        """All that depends on the column alone, as the `known` of `apply`, so that a loop over rows can share it."""
        known: dict[object, ir.Value] = {}
        for scalar, column in itertools.product(self.loops, columns):
            if self.loops[scalar] == {N}:
                self._vector(scalar, block, (0, column), known)
        return known

    def apply(
        self, block: Index, place: Place, sums: ir.Value, total: ir.Value, known: dict[object, ir.Value]
    ) -> ir.Value:
        """The next total. `known` keeps, for one block, what depends on the row alone or the column alone."""
        known[self.summed, *place], known[self.total, *place] = sums, total
        return self._vector(terminator(self.op).operands[0], block, place, known)

    def _vector(self, scalar: ir.Value, block: Index, place: Place, known: dict[object, ir.Value]) -> ir.Value:
        loops = self.loops.get(scalar)
        key = (
            scalar,
            *(position if loop in (loops or ()) else None for loop, position in zip((M, N), place, strict=True)),
        )
        if key in known:
            return known[key]
        type = ir.VectorType.get([self.lanes], scalar.type)
        if scalar in self.maps:
            indices = indices_at(self.maps[scalar], [*map(Index, place), block])
            if loops == {N}:
                known[key] = load_vector(self.buffers[scalar], indices[:-1], self.lanes)
            else:
                known[key] = vector.broadcast(type, memref.load(self.buffers[scalar], values(indices)))
        elif loops is None or isinstance(scalar.owner, arith.ConstantOp):
            known[key] = vector.broadcast(type, scalar if loops is None else clone(scalar.owner, {}).result)
        else:
            operands = {each: self._vector(each, block, place, known) for each in scalar.owner.operands}
            known[key] = clone(scalar.owner, operands).result
            known[key].set_type(type)
        return known[key]
