"""Global and shared memory, with every access checked.

Between two barriers a place in shared memory may have many readers, or one thread that both reads and writes it.
Anything else is a race, even within a warp, and even though threads in step would happen to get it right.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ...arrays.conversion import Array
from .threads import Threads

_NOBODY, _MANY = -1, -2
_CELL = 2  # bytes; the narrowest element in shared memory


class SharedMemory:
    """The shared memory of all blocks, end to end. It remembers who has used each cell since the last barrier."""

    def __init__(self, threads: Threads, size: int) -> None:
        self.threads, self.size = threads, size
        self.bytes, cells = np.zeros(threads.shape[0] * size, np.uint8), (threads.shape[0], size // _CELL)
        self.writer, self.reader, self.copier = (np.full(cells, _NOBODY, np.int16) for _ in range(3))
        self.is_written = np.zeros(cells, bool)
        self.group = np.zeros(cells, np.int32)  # of the asynchronous copy that is on its way there
        self.groups_closed, self.products_closed = (np.zeros((threads.shape[0], 1), np.int32) for _ in range(2))
        self.is_shown = np.zeros(cells, bool)  # to `wgmma`, by a fence since it was written
        self.product = np.full(cells, _NOBODY, np.int32)  # the last group of `wgmma` that is still to read it

    def _whole_blocks(self, what: str) -> Array:
        return self.threads.together(self.threads.shape[1], what)[:, 0]

    def barrier(self) -> None:
        blocks = self._whole_blocks("a barrier")
        self.writer[blocks] = self.reader[blocks] = _NOBODY

    def close_group(self) -> None:
        self.groups_closed[self._whole_blocks("the end of a group of copies")] += 1

    def wait(self, but: int) -> None:
        """Completes all but the last `but` groups of copies. Until a barrier, only its copier may read what landed."""
        blocks = self._whole_blocks("a wait for copies")[:, None]
        landed = blocks & (self.copier != _NOBODY) & (self.group < self.groups_closed - but)
        self.writer[landed], self.copier[landed] = self.copier[landed], _NOBODY

    def show_to_warpgroups(self) -> None:
        blocks = self._whole_blocks("a fence")[:, None]
        self.is_shown |= blocks & (self.writer != _NOBODY) & (self.copier == _NOBODY)

    def multiplied(self, byte: Array, groups: Array) -> Array:
        """Returns the cells that `wgmma` reads, by block and warpgroup. They are in use until it is waited for."""
        blocks = np.flatnonzero(groups.any(1))
        self.threads.require((byte < self.size).reshape(len(byte), 1, -1), "multiplies out of bounds")
        block, cells = np.arange(len(byte)).reshape(-1, 1, 1, 1), np.minimum(byte, self.size - 1) // _CELL
        for holds, fault in (
            (self.copier == _NOBODY, "has not been copied yet"),
            (self.is_written, "nobody wrote"),
            (self.writer == _NOBODY, "was written with no barrier since"),
            (self.is_shown, "was written with no fence since"),
        ):
            of_block = holds[block, cells].all((1, 2, 3))[:, None, None]
            self.threads.require(of_block, f"races on shared memory: it multiplies what {fault}")
        self.product[block[blocks], cells[blocks]] = self.products_closed[block[blocks], 0]
        return self.bytes.view(np.uint16).reshape(len(byte), -1)[block, cells]

    def close_products(self) -> None:
        self.products_closed[self._whole_blocks("the end of a group of products")] += 1

    def wait_for_products(self, but: int) -> None:
        """Completes all but the last `but` groups of `wgmma`. Another warpgroup knows of that only after a barrier."""
        blocks = self._whole_blocks("a wait for products")[:, None]
        done = blocks & (self.product != _NOBODY) & (self.product < self.products_closed - but)
        self.reader[done], self.product[done] = _MANY, _NOBODY

    def note(self, start: Array, size: int, verb: str) -> None:
        """Records an access to `size` bytes, and reports a race. `verb` is `reads`, `writes` or `copies to`."""
        threads = self.threads
        cells, me = threads.spread(start // _CELL + np.arange(size // _CELL)), threads.thread
        cells, byte = np.where(threads.active, cells, 0), cells * _CELL % self.size
        race = f"races on shared memory: it {verb} byte {{}}, which"
        copier, writer, reader = (each.reshape(-1)[cells] for each in (self.copier, self.writer, self.reader))
        threads.require(copier == _NOBODY, f"{race} thread {{}} has not finished copying to", byte, copier)
        threads.require(
            (writer == _NOBODY) | (writer == me), f"{race} thread {{}} wrote with no barrier since", byte, writer
        )
        is_unread = (reader == _NOBODY) | (reader == me)
        if verb == "reads":
            threads.require(
                self.is_written.reshape(-1)[cells], "reads byte {} of shared memory, which nobody wrote", byte
            )
            self._set(self.reader, cells, me)
            self._set(self.reader, cells, _MANY, ~is_unread | (self.reader.reshape(-1)[cells] != me))
            return
        threads.require(is_unread, f"{race} another thread read with no barrier since", byte)
        threads.require(self.product.reshape(-1)[cells] == _NOBODY, f"{race} is still being multiplied", byte)
        self._set(self.is_shown, cells, False)
        self._set(self.writer, cells, me)
        writer = self.writer.reshape(-1)[cells]
        threads.require(writer == me, f"{race} thread {{}} writes at the same time", byte, writer)
        self._set(self.is_written, cells, True)
        if verb == "copies to":
            self._set(self.copier, cells, me)
            self._set(self.group, cells, self.groups_closed[..., None])

    def _set(self, table: Array, cells: Array, value: Array | int, where: Array | bool = True) -> None:
        scatter(table.reshape(-1), cells, np.asarray(value), self.threads.active & where)


def scatter(array: Array, places: Array, values: Array, where: Array) -> None:
    places, values, spread = np.broadcast_arrays(places, values, where)
    if where.all():
        array[places] = values
    else:
        array[places[spread]] = values[spread]


class MemRef(NamedTuple):
    """A strided view of a buffer, as an MLIR memref is."""

    elements: Array
    offset: Array
    sizes: Sequence[Array]
    strides: Sequence[Array]
    shared: SharedMemory | None = None

    def part(self, offsets: Sequence[Array], sizes: Sequence[Array], kept: Sequence[int], threads: Threads) -> Self:
        self._locate(offsets, sizes, "takes a view", threads)
        offset = self.offset + sum(at * stride for at, stride in zip(offsets, self.strides, strict=True))
        return self._replace(
            offset=offset, sizes=[sizes[axis] for axis in kept], strides=[self.strides[a] for a in kept]
        )

    def _locate(self, indices: Sequence[Array], extents: Sequence[Array | int], verb: str, threads: Threads) -> Array:
        place = self.offset
        for axis, (at, extent, size, stride) in enumerate(zip(indices, extents, self.sizes, self.strides, strict=True)):
            fault = f"{verb} out of bounds: from {{}} to {{}} on axis {axis}, which has {{}} elements"
            threads.require((at >= 0) & (at + extent <= size), fault, at, at + extent, size)
            place = place + at * stride
        return place

    def places(self, indices: Sequence[Array], length: int, alignment: int, verb: str, threads: Threads) -> Array:
        """Checks an access to `length` elements, and returns their indices in `elements`.

        An idle thread gets the first.
        """
        start, itemsize = (
            self._locate(indices, [*[1] * len(indices), length][1:], verb, threads),
            self.elements.itemsize,
        )
        threads.require((start >= 0) & (start + length <= len(self.elements)), f"{verb} out of bounds of its buffer")
        if alignment > itemsize:
            threads.require(
                start * itemsize % alignment == 0, f"{verb} a vector that is not aligned to {alignment} bytes"
            )
        if self.shared:
            self.shared.note(start * itemsize, length * itemsize, verb)
        return np.where(threads.active, start, 0) + np.arange(length)

    def load(self, indices: Sequence[Array], length: int, alignment: int, threads: Threads) -> Array:
        return self.elements[self.places(indices, length, alignment, "reads", threads)]

    def store(
        self, value: Array, indices: Sequence[Array], alignment: int, threads: Threads, verb: str = "writes"
    ) -> None:
        scatter(self.elements, self.places(indices, value.shape[-1], alignment, verb, threads), value, threads.active)
