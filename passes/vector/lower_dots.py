"""Lowers a product of a few rows with a matrix whose rows are read where they lie.

    linalg.generic {gemmc.dots} ins(%queries, %keys)

    scf.for %key, by 16 { scf.for %row, by 4 {
      four times: scf.for %k, by 16 { 4 rows x 4 keys of vector.fma }
      for each row: fold the 16 vectors of sums into the lanes of one, and store that
    } }

The lanes run along K, unlike a micro-kernel's. To fold them takes three instructions for each result, which for a few
rows is far less than to transpose the matrix.
"""

from ..core.integers import ceildiv
from ..ir.annotations import target_of
from ..ir.attributes import is_marked, read_attribute
from ..ir.base import Pass
from ..ir.buffers import INTO_L1, LINE_BYTES, fold_neighbours, load_vector, require_buffers
from ..ir.dots import DOTS
from ..ir.index import Index, dim, loop, remembering_constants, select, values
from ..ir.mlir import arith, find_all, instead_of, ir, linalg, memref, users, vector
from ..ir.scalars import bytes_of, constant, convert, element_of
from ..machine.encodings import Encoding
from ..machine.formats import FORMATS

_MOST_ROWS = 8
_AHEAD = 4096  # bytes of the matrix


class LowerDots(Pass, needs_target=True):
    """Lower products that have no packed operand to dot products along the lanes."""

    def run(self, module: ir.Module) -> None:
        for op in (op for op in find_all(module, linalg.GenericOp) if is_marked(op, DOTS)):
            require_buffers(op)
            instruction = target_of(module).instruction_for(FORMATS["f32"], Encoding(FORMATS["f32"]))
            assert instruction is not None
            for fill in (user for user in users(op.outputs[0]) if isinstance(user, linalg.FillOp)):
                fill.erase()
            with instead_of(op), remembering_constants():
                _Dots(op, instruction.lanes, instruction.registers).emit()


class _Dots:
    def __init__(self, op: linalg.GenericOp, lanes: int, registers: int) -> None:
        (self.rows, self.matrix, self.sums), run = op.operands, read_attribute(op, DOTS)
        self.lanes, self.type = lanes, ir.VectorType.get([lanes], element_of(self.sums))
        self.height = next(count for count in range(min(run, _MOST_ROWS), 0, -1) if run % count == 0)
        self.width = min(1 << (registers * 9 // 16 // self.height).bit_length() - 1, lanes // 2)

    def emit(self) -> None:
        """The last block overlaps the one before, so that every row of the matrix lies at a fixed distance."""
        count = dim(self.matrix, 0)
        has_a_block = Index(self.lanes).at_most(count)
        with loop(0, select(has_a_block, count, 0), self.lanes) as column:
            self._block(column.index.min(count - self.lanes))
        with loop(0, select(has_a_block, 0, count)) as column, loop(0, dim(self.rows, 0)) as row:
            [[sums]] = self._sums(row.index, 1, [column.index])
            total = vector.reduction(
                self.type.element_type, vector.CombiningKind.ADD, sums, fastmath=arith.FastMathFlags.reassoc
            )
            memref.store(total, self.sums, values([row.index, column.index]))

    def _block(self, column: Index) -> None:
        with loop(0, dim(self.rows, 0), self.height) as row:
            parts = []
            for first in range(0, self.lanes, self.width):
                sums = self._sums(row.index, self.height, [column + (first + each) for each in range(self.width)])
                parts.append([fold_neighbours(arith.AddFOp, each) for each in sums])
            for offset, folded in enumerate(zip(*parts, strict=True)):
                vector.store(
                    fold_neighbours(arith.AddFOp, list(folded)), self.sums, values([row.index + offset, column])
                )

    def _prefetch(self, first: Index, k: Index) -> None:
        """Asks for as much as one step reads, some rows ahead. It goes in order of address, as the loads do not."""
        size, length = bytes_of(element_of(self.matrix)), dim(self.matrix, 1).static
        if not length or length * size > _AHEAD:  # each row is then a stream that the hardware follows
            return
        for start in range(0, self.width * self.lanes, LINE_BYTES // size):
            element = k * self.width + start
            place = first + element // length + ceildiv(_AHEAD, length * size), element % length
            memref.prefetch(self.matrix, values(place), False, INTO_L1, True)

    def _sums(self, top: Index, height: int, columns: list[Index]) -> list[list[ir.Value]]:
        """Returns, for each row, a vector of sums for each of those rows of the matrix."""
        depth = dim(self.matrix, 1)
        whole = depth.round_down(self.lanes)

        def step(k: Index, sums: list[ir.Value], present: Index | None = None) -> list[ir.Value]:
            self._prefetch(columns[0], k)
            loaded = [
                convert(load_vector(self.matrix, [each, k], self.lanes, present), element_of(self.sums))
                for each in columns
            ]
            rows = (load_vector(self.rows, [top + offset, k], self.lanes, present) for offset in range(height))
            totals = iter(sums)
            return [vector.fma(a, b, next(totals)) for a in rows for b in loaded]

        with loop(0, whole, self.lanes, [constant(self.type, 0)] * (height * len(columns))) as k:
            k.carried = step(k.index, k.carried)
        sums = k.carried
        if not depth.is_multiple_of(self.lanes):
            sums = step(whole, sums, depth - whole)
        return [sums[start : start + len(columns)] for start in range(0, len(sums), len(columns))]
