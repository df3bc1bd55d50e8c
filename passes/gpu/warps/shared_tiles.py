"""Tiles in shared memory.

Their rows are not padded, since the largest tiles fill the memory exactly. Instead the 16-byte chunks of each row are
permuted, so that the same chunk of any 8 neighbouring rows lies in 8 different groups of banks.
"""

from collections.abc import Sequence

from ...ir.index import Index
from ...ir.mlir import arith, ir, memref
from ...ir.scalars import bytes_of
from ..ir.accesses import joined, load, split_constant, store
from ..ir.launches import WORKGROUP
from ..machine.instances import VECTOR_BYTES

_CHUNKS_IN_BANKS = 8  # 32 banks of 4 bytes


class SharedTile:
    def __init__(self, memory: ir.Value, offset: int, shape: tuple[int, int, int], element: ir.Type) -> None:
        """`shape` is its buffers, its rows and its columns."""
        type = ir.MemRefType.get(shape, element, memory_space=ir.Attribute.parse(WORKGROUP))
        self.view = memref.view(type, memory, Index(offset).value, [])
        (buffers, self.rows, self.columns), self.chunk = shape, VECTOR_BYTES // bytes_of(element)
        self.end = offset + buffers * self.rows * self.columns * bytes_of(element)

    def place(self, buffer: Index, row: Index, column: Index) -> list[Index]:
        chunks = min(self.columns // self.chunk, _CHUNKS_IN_BANKS)
        # Whole periods of the permutation are kept out of it, so that they can be an instruction's own offset.
        (top, down), (left, right) = split_constant(row), split_constant(column)
        flipped = (top + down % _CHUNKS_IN_BANKS) // (_CHUNKS_IN_BANKS // chunks) % chunks * self.chunk
        periods, right = divmod(right, chunks * self.chunk)
        return [buffer, row, Index(arith.xori((left + right).value, flipped.value)) + periods * chunks * self.chunk]

    def read(self, buffer: Index, row: Index, column: Index, length: int) -> list[ir.Value]:
        """Loads in pieces of up to a chunk."""
        starts = range(0, length, self.chunk)
        return [load(self.view, self.place(buffer, row, column + at), min(length, self.chunk)) for at in starts]

    def write(self, buffer: Index, row: Index, column: Index, scalars: Sequence[ir.Value]) -> None:
        for at in range(0, len(scalars), self.chunk):
            store(joined(scalars[at : at + self.chunk]), self.view, self.place(buffer, row, column + at))
