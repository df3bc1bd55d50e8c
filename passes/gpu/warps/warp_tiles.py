"""What a warp multiplies at once, and which of its lanes holds each operand and sum.

A matrix instruction fixes which lanes hold which part of K. But a sum does not depend on the order of K, so long as A
and B agree. So here each lane has a run of neighbours along K, which it reads with one access, and gives a part of
it to each instruction. Only `ldmatrix` needs no such freedom.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.buffers import halves
from ...ir.index import Index, values
from ...ir.mlir import arith, ir, llvm, math
from ...ir.scalars import constant, integer_type
from ..ir.accesses import joined, scalars_of, split_constant
from ..ir.launches import create
from ..machine.instances import Instance
from ..machine.machines import WARPGROUP, Gpu, Sizes
from .shared_tiles import SharedTile

Registers = list[ir.Value]


class Strip(NamedTuple):
    """Sums of neighbouring columns."""

    row: Index
    column: Index
    sums: Sequence[ir.Value]


class WarpTile(ABC):
    """What a warp multiplies at once, as one lane sees it."""

    instruction: str
    rows: list[Index]  # of A, that it reads
    columns: list[Index]  # of B
    groups, group = 1, Index(0)  # of lanes, each with a run of K; and this lane's
    reads_transposed = False  # whether it can read B from a K x N tile

    @abstractmethod
    def zeros(self) -> Registers: ...

    @abstractmethod
    def multiply(self, a: Registers, b: Registers, sums: Registers) -> Registers: ...

    @abstractmethod
    def runs(self, sums: Registers) -> Iterator[Strip]: ...

    def read_a(self, tile: SharedTile, buffer: Index, row: Index, k: Index, depth: int) -> Registers:
        return [tile.read(buffer, row + each, k, depth)[0] for each in self.rows]

    def read_b(self, tile: SharedTile, buffer: Index, column: Index, k: Index, depth: int) -> Registers:
        return [tile.read(buffer, column + each, k, depth)[0] for each in self.columns]


def _zeros(*shape: int) -> ir.Value:
    return constant(ir.VectorType.get(shape, ir.F32Type.get()), 0)


class Mfma(WarpTile):
    """Two of AMD's instructions. They compute the transpose, in which a lane has runs of four columns and not rows."""

    def __init__(self, lane: Index, shape: Sizes) -> None:
        self.side, self.depth, self.groups = shape[0], shape[2] // 2, 64 // shape[0]
        self.instruction = f"v_mfma_f32_{self.side}x{self.side}x{self.depth}"
        self.rows = self.columns = [lane % self.side]
        self.group = lane // self.side

    def zeros(self) -> Registers:
        return [_zeros(self.side // self.groups)]

    def multiply(self, a: Registers, b: Registers, sums: Registers) -> Registers:
        [total], sizes = sums, {"m": f"{self.side} : i32", "n": f"{self.side} : i32", "k": f"{self.depth} : i32"}
        for x, w in zip(halves(a[0]), halves(b[0]), strict=True):
            total = create("amdgpu.mfma", [total.type], [w, x, total], **sizes).result
        return [total]

    def runs(self, sums: Registers) -> Iterator[Strip]:
        scalars = scalars_of(*sums)
        for at in range(0, len(scalars), 4):
            yield Strip(self.rows[0], self.group * 4 + at * self.groups, scalars[at : at + 4])


def _mma(a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    return create("nvgpu.mma.sync", [total.type], [a, b, total], mmaShape="[16, 8, 16]").result


class Mma(WarpTile):
    """Two of NVIDIA's instructions side by side, fed by `ldmatrix`, for which each lane names one row of 8 elements."""

    instruction = "mma.sync.m16n8k16"

    def __init__(self, lane: Index, reads_transposed: bool) -> None:
        self.lane, self.reads_transposed = lane, reads_transposed

    def zeros(self) -> Registers:
        return [_zeros(2, 2)] * 2

    def read_a(self, tile: SharedTile, buffer: Index, row: Index, k: Index, depth: int) -> Registers:
        return [self._load(tile, buffer, row + self.lane % 16, k + self.lane // 16 * 8)]

    def read_b(self, tile: SharedTile, buffer: Index, column: Index, k: Index, depth: int) -> Registers:
        if self.reads_transposed:
            loaded = self._load(tile, buffer, k + self.lane % 16, column + self.lane // 16 * 8, transpose=True)
        else:
            loaded = self._load(tile, buffer, column + self.lane % 8 + self.lane // 16 * 8, k + self.lane // 8 % 2 * 8)
        half = ir.VectorType.get([2, 2], loaded.type.element_type)
        rows = ({"offsets": f"[{start}]", "sizes": "[2]", "strides": "[1]"} for start in (0, 2))
        return [create("vector.extract_strided_slice", [half], [loaded], **each).result for each in rows]

    def _load(self, tile: SharedTile, buffer: Index, row: Index, column: Index, transpose: bool = False) -> ir.Value:
        type, place = ir.VectorType.get([4, 2], tile.view.type.element_type), values(tile.place(buffer, row, column))
        flags = {"numTiles": "4 : i32", "transpose": ir.BoolAttr.get(transpose)}
        return create("nvgpu.ldmatrix", [type], [tile.view, *place], **flags).result

    def multiply(self, a: Registers, b: Registers, sums: Registers) -> Registers:
        return [_mma(a[0], half, total) for half, total in zip(b, sums, strict=True)]

    def runs(self, sums: Registers) -> Iterator[Strip]:
        for half, scalars in enumerate(map(scalars_of, sums)):
            for at in 0, 2:
                yield Strip(self.lane // 4 + 4 * at, self.lane % 4 * 2 + 8 * half, scalars[at : at + 2])


class MmaOfFewRows(WarpTile):
    """The same instruction on the transpose, which gives its short side to the rows. Two follow each other along K."""

    instruction = Mma.instruction
    groups = 4

    def __init__(self, lane: Index) -> None:
        self.rows, self.columns, self.group = [lane // 4], [lane // 4, lane // 4 + 8], lane % 4

    def zeros(self) -> Registers:
        return [_zeros(2, 2)]

    def multiply(self, a: Registers, b: Registers, sums: Registers) -> Registers:
        [total], x, (upper, lower) = sums, scalars_of(*a), map(scalars_of, b)
        for at in 0, 4:
            w = [each for pair in (at, at + 2) for side in (upper, lower) for each in side[pair : pair + 2]]
            total = _mma(joined(w, [4, 2]), joined(x[at : at + 4], [2, 2]), total)
        return [total]

    def runs(self, sums: Registers) -> Iterator[Strip]:
        for at, scalar in enumerate(scalars_of(*sums)):
            yield Strip(self.group * 2 + at % 2, self.columns[at // 2], [scalar])


class Wgmma(WarpTile):
    """A warp's quarter of Hopper's instruction. It reads shared memory itself, so its operands are descriptors."""

    _SWIZZLE_OF_128_BYTES = 1 << 62
    _EIGHT_ROWS = 64  # chunks

    def __init__(self, lane: Index, width: int, dtype: str, reads_transposed: bool) -> None:
        self.lane, self.width, self.dtype, self.reads_transposed = lane, width, dtype, reads_transposed
        self.instruction = f"wgmma.m64n{width}k16"

    def zeros(self) -> Registers:
        return [llvm.mlir_zero(llvm.StructType.get_literal([ir.F32Type.get()] * (self.width // 2)))]

    def read_a(self, tile: SharedTile, buffer: Index, row: Index, k: Index, depth: int) -> Registers:
        top, down = split_constant(row)
        return [self._descriptor(tile, buffer, top.round_down(16 * WARPGROUP) + down, k)]

    def read_b(self, tile: SharedTile, buffer: Index, column: Index, k: Index, depth: int) -> Registers:
        return [self._descriptor(tile, buffer, *((k, column) if self.reads_transposed else (column, k)))]

    def _descriptor(self, tile: SharedTile, buffer: Index, row: Index, column: Index) -> ir.Value:
        """Emits a corner's address, the distance to the next panel, and that to the next eight rows."""
        i64, panel = integer_type(64), tile.rows // 8 * self._EIGHT_ROWS
        layout = constant(i64, self._SWIZZLE_OF_128_BYTES | self._EIGHT_ROWS << 32 | panel << 16)
        return arith.addi(arith.index_castui(i64, tile.chunk_address(buffer, row, column).value), layout)

    def multiply(self, a: Registers, b: Registers, sums: Registers) -> Registers:
        settings = {
            "shape": f"#nvvm.shape<m = 64, n = {self.width}, k = 16>",
            "typeD": "#nvvm.wgmma_type<f32>",
            "scaleD": "#nvvm.wgmma_scale_out<one>",
            "layoutA": "#nvvm.mma_layout<row>",
            "layoutB": f"#nvvm.mma_layout<{'row' if self.reads_transposed else 'col'}>",
        }
        for side in "AB":
            settings[f"type{side}"] = f"#nvvm.wgmma_type<{self.dtype}>"
            settings[f"scale{side}"] = "#nvvm.wgmma_scale_in<one>"
        return [create("nvvm.wgmma.mma_async", [sums[0].type], [*sums, *a, *b], **settings).result]

    def runs(self, sums: Registers) -> Iterator[Strip]:
        f32 = ir.F32Type.get()
        # An empty instruction with side effects keeps LLVM from moving a sum's use to before the wait.
        scalars = [
            llvm.inline_asm(f32, [llvm.extractvalue(f32, sums[0], [at])], "", "=f,0", has_side_effects=True)
            for at in range(self.width // 2)
        ]
        for at in range(0, len(scalars), 2):
            yield Strip(self.lane // 4 + 4 * (at % 4), self.lane % 4 * 2 + at // 4 * 8, scalars[at : at + 2])


class Fma(WarpTile):
    """Without a matrix instruction, each of 16 lanes has four rows of a few neighbouring columns."""

    instruction = "fma"

    def __init__(self, lane: Index, shape: Sizes) -> None:
        down = shape[0] // 4
        across = 16 // down
        self.width = shape[1] // across
        self.rows = [lane // across + row * down for row in range(4)]
        self.columns = [lane % across * self.width + column for column in range(self.width)]

    def zeros(self) -> Registers:
        return [constant(ir.F32Type.get(), 0)] * (4 * self.width)

    def multiply(self, a: Registers, b: Registers, sums: Registers) -> Registers:
        pairs = [(row, column) for row in map(scalars_of, a) for column in map(scalars_of, b)]
        for k in range(len(pairs[0][0])):
            sums = [math.fma(row[k], column[k], total) for (row, column), total in zip(pairs, sums, strict=True)]
        return sums

    def runs(self, sums: Registers) -> Iterator[Strip]:
        for number, row in enumerate(self.rows):
            yield Strip(row, self.columns[0], sums[number * self.width :][: self.width])


def warp_tile(gpu: Gpu, instance: Instance, lane: Index) -> WarpTile:
    shape, layout = instance.warp_tile, instance.layout
    if instance.by_warpgroups:
        return Wgmma(lane, shape[1], instance.dtype, reads_transposed=layout == "rr")
    if gpu.family == "nvidia":
        return Mma(lane, reads_transposed=layout == "rr") if shape[0] == 16 else MmaOfFewRows(lane)
    return Mfma(lane, shape) if gpu.family == "amd" else Fma(lane, shape)
