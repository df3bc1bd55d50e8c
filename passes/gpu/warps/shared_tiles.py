"""Tiles in shared memory.

Their rows are not padded, since the largest tiles fill the memory exactly. Instead the 16-byte chunks of each row are
permuted, so that the same chunk of any 8 neighbouring rows lies in 8 different groups of banks. For rows of
128 bytes that is the swizzle which `wgmma` knows. So its tiles are cut into panels of that width, one under another.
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
    def __init__(
        self, memory: ir.Value, offset: int, shape: tuple[int, int, int], element: ir.Type, in_panels: bool = False
    ) -> None:
        """`shape` is its buffers, its rows and its columns."""
        (buffers, self.rows, self.columns), self.chunk = shape, VECTOR_BYTES // bytes_of(element)
        self.memory, self.offset, self.width = memory, offset, _CHUNKS_IN_BANKS * self.chunk if in_panels else shape[2]
        stored = buffers, self.rows * self.columns // self.width, self.width
        type = ir.MemRefType.get(stored, element, memory_space=ir.Attribute.parse(WORKGROUP))
        self.view = memref.view(type, memory, Index(offset).value, [])
        self.end = offset + buffers * self.rows * self.columns * bytes_of(element)

    def place(self, buffer: Index, row: Index, column: Index) -> list[Index]:
        chunks = min(self.columns // self.chunk, _CHUNKS_IN_BANKS)
        # Whole periods of the permutation are kept out of it, so that they can be an instruction's own offset.
        (top, down), (left, right) = split_constant(row), split_constant(column)
        flipped = (top + down % _CHUNKS_IN_BANKS) // (_CHUNKS_IN_BANKS // chunks) % chunks * self.chunk
        if self.width < self.columns:
            row = row + left // self.width * self.rows + right // self.width * self.rows
            left, right = left % self.width, right % self.width
        periods, right = divmod(right, chunks * self.chunk)
        return [buffer, row, Index(arith.xori((left + right).value, flipped.value)) + periods * chunks * self.chunk]

    def chunk_address(self, buffer: Index, row: Index, column: Index) -> Index:
        """Returns where an element would lie if no row were permuted, in chunks from the start of shared memory."""
        start = Index(memref.extract_aligned_pointer_as_index(self.memory)) // VECTOR_BYTES
        line = buffer * self.view.type.shape[1] + row + column // self.width * self.rows
        return (
            start + line * (self.width // self.chunk) + column % self.width // self.chunk + self.offset // VECTOR_BYTES
        )

    def read(self, buffer: Index, row: Index, column: Index, length: int) -> list[ir.Value]:
        """Loads in pieces of up to a chunk."""
        starts = range(0, length, self.chunk)
        return [load(self.view, self.place(buffer, row, column + at), min(length, self.chunk)) for at in starts]

    def write(self, buffer: Index, row: Index, column: Index, scalars: Sequence[ir.Value]) -> None:
        for at in range(0, len(scalars), self.chunk):
            store(joined(scalars[at : at + self.chunk]), self.view, self.place(buffer, row, column + at))
