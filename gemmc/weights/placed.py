"""`PlacedCodes`: a weight's codes where they lie, whether that is a mapped file, a plain array or a kernel's panels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..arrays.pages import empty_on_huge_pages
from ..machine.host import default_threads
from ..passes.core.integers import ceildiv, round_up
from ..passes.machine.encodings import Encoding
from ..process.background import Background
from . import subbytes
from .kinds import element_type
from .moving import mover, period_of_move
from .placement import Placement

_SLAB = 1 << 24  # codes that a thread moves before it gives a file's pages back
_LEAST_SHARED = 1 << 20  # codes; fewer are moved before a thread has started


class Packing(NamedTuple):
    """How a layer holds codes of `[..., N, K]`: in the layout of that encoding, perhaps with the top bit inverted."""

    shape: tuple[int, ...]
    encoding: Encoding
    is_flipped: bool = False

    @property
    def placement(self) -> Placement:
        return Placement.in_panels(self.encoding, self.is_flipped)

    def geometry(self) -> tuple[tuple[int, ...], Array]:
        """Returns the packed array's shape in bytes, as `[matrices, panels, bytes]`, and where each row starts."""
        assert self.encoding.layout is not None
        (*leading, n, k), (columns, group, fields) = self.shape, self.encoding.layout
        shape = math.prod(leading), ceildiv(n, columns), k // group * self.placement.stride
        panel, column = np.divmod(np.arange(n), columns)
        starts = (np.arange(shape[0])[:, None] * shape[1] + panel) * shape[2] + column * (4 if fields else group)
        return shape, starts.reshape(*leading, n)


@dataclass(frozen=True, eq=False)
class PlacedCodes:
    """Codes of `[..., N, K]`, which never change. Each row has room for whole periods of its placement."""

    memory: Array  # contiguous
    starts: Array  # `[..., N]`, in bytes
    k: int
    encoding: Encoding
    placement: Placement
    packing: Packing | None = None  # if the memory is just what that gives
    give_back: Callable[[], None] | None = None  # the pages of a mapped file, which come again when they are read

    @classmethod
    def in_rows(cls, rows: Array, k: int, encoding: Encoding, placement: Placement, **mapped: Any) -> PlacedCodes:
        """Views an array that has a row of the codes along its last axis."""
        rows = np.ascontiguousarray(rows)
        starts = np.arange(0, rows.nbytes, rows.shape[-1] * rows.itemsize).reshape(rows.shape[:-1])
        return cls(rows, starts, k, encoding, placement, **mapped)

    @classmethod
    def of(cls, codes: Array, encoding: Encoding) -> PlacedCodes:
        """Copies codes that have an element each."""
        placement, k = Placement.dense(encoding.bits), codes.shape[-1]
        padded = (
            np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, spare)]) if (spare := -k % placement.period) else codes
        )
        return cls.in_rows(subbytes.pack(padded, encoding.codes), k, encoding, placement)

    @classmethod
    def in_panels(cls, packed: Array, packing: Packing, encoding: Encoding) -> PlacedCodes:
        """Views what `packed` gave."""
        return cls(packed, packing.geometry()[1], packing.shape[-1], encoding, packing.placement, packing)

    @classmethod
    def gathered(cls, leading: Sequence[int], parts: Sequence[tuple[Any, PlacedCodes]]) -> PlacedCodes:
        """Copies codes of one encoding and K into memory of their own. Each part comes with its index into the rows."""
        k, encoding = parts[0][1].k, parts[0][1].encoding
        placement = Placement.dense(encoding.bits)
        rows = empty_on_huge_pages((*leading, ceildiv(k, placement.period) * placement.stride), np.dtype(np.uint8))
        whole = cls.in_rows(rows, k, encoding, placement)
        for index, part in parts:
            part._move(rows, whole.starts[index], placement)
        return whole

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.starts.shape, self.k

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(element_type(self.encoding))

    @property
    def nbytes(self) -> int:
        return self.memory.nbytes if self.packing else self.starts.size * ceildiv(self.k * self.encoding.bits, 8)

    def with_rows(self, starts: Array) -> PlacedCodes:
        """Views some of its rows, in any order and shape."""
        return replace(self, starts=starts, packing=None)

    def flipped(self) -> PlacedCodes:
        """Views integers as those of the other signedness that are half of the range away."""
        packing = self.packing and self.packing._replace(is_flipped=not self.packing.is_flipped)
        placement = self.placement._replace(is_flipped=not self.placement.is_flipped)
        return replace(self, encoding=self.encoding.flipped, placement=placement, packing=packing)

    def in_own_memory(self) -> PlacedCodes:
        return self.gathered(self.starts.shape, [(..., self)]) if self.give_back else self

    def read(self) -> Array:
        """Returns a new array, with one code to an element."""
        placement = Placement.in_bytes(self.encoding.bits)
        rows = np.empty((*self.starts.shape, round_up(self.k, self.placement.period)), np.uint8)
        self._move(rows, self.in_rows(rows, self.k, self.encoding, placement).starts, placement)
        return np.ascontiguousarray(subbytes.from_low_bits(rows, self.encoding.codes)[..., : self.k]).view(self.dtype)

    def packed(self, packing: Packing) -> Array:
        """Returns the bytes that a layer holds."""
        if self.packing and (self.packing.shape, self.placement) == (packing.shape, packing.placement):
            return self.memory
        shape, starts = packing.geometry()
        packed = empty_on_huge_pages(shape, np.dtype(np.uint8))
        if packing.encoding.layout and packing.shape[-2] % packing.encoding.layout.columns:
            packed[:, -1] = 0  # for the columns of padding
        self._move(packed, starts, packing.placement)
        return packed

    def _move(self, target: Array, starts: Array, placement: Placement) -> None:
        period = period_of_move(self.placement, placement, self.k)
        move, periods = mover(self.placement, placement, period), ceildiv(self.k, period)
        old, new = (np.ascontiguousarray(each, np.int64).reshape(-1) for each in (self.starts, starts))
        assert len(old) == len(new)
        threads = default_threads() if len(old) * self.k >= _LEAST_SHARED else 1
        step = ceildiv(len(old), round_up(ceildiv(len(old) * self.k, _SLAB), threads))

        def move_slab(first: int) -> None:
            places = self.memory.ctypes.data, old[first:].ctypes.data, target.ctypes.data, new[first:].ctypes.data
            move(*places, min(step, len(old) - first), periods)
            if self.give_back:
                self.give_back()

        with Background(threads) as pool:
            pool.map(move_slab, range(0, len(old), step))
