"""The instructions that a warp carries out together, with the lane layouts of their makers' manuals.

These are from the manuals, and share nothing with the passes: AMD's "CDNA3 Instruction Set Architecture", with its
Matrix Instruction Calculator, and NVIDIA's "Parallel Thread Execution ISA". Each layout gives, for every lane and every
element of its registers, a row and a column.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ...arrays.conversion import Array
from .threads import Threads

LaneMap = tuple[Array, Array]
WARPGROUP_THREADS = 128


class LaneLayouts(NamedTuple):
    shape: tuple[int, int, int]
    a: LaneMap  # M x K
    b: LaneMap  # K x N
    sums: LaneMap


def _grid(lanes: int, elements: int) -> tuple[Array, Array]:
    lane, element = np.indices((lanes, elements))
    return lane, element


def mfma(side: int, depth: int) -> LaneLayouts:
    """Returns the lane layouts of AMD's 32x32x8 or 16x16x16 instruction, on f16 or bf16."""
    lane, element = _grid(64, 4)
    outer, k = lane % side, 4 * (lane // side) + element
    lane, register = _grid(64, side * side // 64)
    row = 8 * (register // 4) + 4 * (lane // side) + register % 4
    return LaneLayouts((side, side, depth), (outer, k), (k, outer), (row, lane % side))


def mma() -> LaneLayouts:
    """Returns the lane layouts of NVIDIA's m16n8k16 instruction, on f16 or bf16."""
    lane, i = _grid(32, 8)
    a = lane // 4 + 8 * (i // 2 % 2), 2 * (lane % 4) + i % 2 + 8 * (i // 4)
    lane, i = _grid(32, 4)
    b = 2 * (lane % 4) + i % 2 + 8 * (i // 2), lane // 4
    return LaneLayouts((16, 8, 16), a, b, (lane // 4 + 8 * (i // 2), 2 * (lane % 4) + i % 2))


def wgmma_sums(width: int) -> LaneMap:
    """Returns where each thread of a warpgroup has the sums of NVIDIA's m64nNk16 instruction."""
    thread, i = _grid(WARPGROUP_THREADS, width // 2)
    return thread // 32 * 16 + thread % 32 // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (thread % 4) + i % 2


def described(descriptor: Array, size: int, is_transposed: bool, threads: Threads) -> Array:
    """Returns the byte in shared memory of each element of an operand of `wgmma`, by block, warpgroup, row and K."""
    by_group = threads.spread(descriptor).reshape(threads.shape[0], -1, WARPGROUP_THREADS, 1)
    threads.require((by_group == by_group[:, :, :1]).reshape(*threads.shape, 1), "has a descriptor of its own")
    threads.require(descriptor >> 62 == 1, "has a descriptor without the swizzle of 128 bytes")
    start, leading, stride = ((by_group[:, :, :1] >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    row, k = _grid(size, 16)
    if is_transposed:
        byte = start + row // 64 * leading + k // 8 * stride + k % 8 * 128 + row % 64 * 2
    else:
        byte = start + row // 8 * stride + row % 8 * 128 + k * 2
    return byte ^ (byte >> 7 & 7) << 4


def _by_warp(registers: Array, threads: Threads) -> Array:
    return threads.spread(registers).reshape(-1, threads.lanes, registers.shape[-1])


def flushed(registers: Array) -> Array:
    is_normal = ~(np.abs(registers) < ml_dtypes.finfo(registers.dtype).smallest_normal)  # type: ignore[no-untyped-call]
    return np.where(is_normal, registers, np.zeros((), registers.dtype))


def multiply(layouts: LaneLayouts, a: Array, b: Array, sums: Array, threads: Threads) -> Array:
    threads.together(threads.lanes, "a matrix instruction")

    def matrices(registers: Array, layout: LaneMap, *shape: int) -> Array:
        warps = _by_warp(registers.astype(np.float32), threads)
        filled = np.empty((len(warps), *shape), np.float32)
        filled[:, *layout] = warps
        return filled

    m, n, k = layouts.shape
    products = matrices(a, layouts.a, m, k) @ matrices(b, layouts.b, k, n)
    return sums + products[:, *layouts.sums].reshape(*threads.shape, -1)


def ldmatrix(rows: Array, count: int, transpose: bool, threads: Threads) -> Array:
    """Gives each lane two neighbouring elements of each 8x8 matrix. Lane `8 i + r` has read row r of matrix i."""
    threads.together(threads.lanes, "ldmatrix")
    lane, i = _grid(32, 2 * count)
    row, column = (lane // 4, 2 * (lane % 4) + i % 2)[:: -1 if transpose else 1]
    return _by_warp(rows, threads)[:, 8 * (i // 2) + row, column].reshape(*threads.shape, -1)
