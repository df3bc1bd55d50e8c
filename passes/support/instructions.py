"""The multiply-accumulate instructions, one record each."""

import itertools
from dataclasses import dataclass

from .formats import FORMATS, Format

Tile = tuple[int, int]
Pairs = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Instruction:
    """`sums[lane] += sum(a[i] * b[lane, i] for i in range(group))`: one output channel in each lane."""

    name: str
    operand: str  # the type that it multiplies; operands stored in another are decoded first
    accepts: Pairs  # formats of the activations and the weights that decode to its operands exactly
    lanes: int
    group: int  # how many consecutive K it sums at once, and so how weights are packed
    features: tuple[str, ...]
    intrinsic: str | None  # None is `vector.fma`. Of an unsigned and a signed operand, the unsigned comes first
    tiles: tuple[Tile, ...]  # register tiles worth trying, as rows x columns
    chains: int = 8  # independent sums needed to hide its latency
    unroll: int = 1  # K steps in one trip of a full tile's loop
    fetch_slots: float = 0.18  # what loading a vector of weights from L2 costs, in issue slots
    accumulator: str = "f32"
    accumulates: bool = True  # otherwise it gives only the products, and an add follows
    widening: str | None = None  # an intrinsic that, multiplying by ones, adds its 16-bit results in pairs
    lookup: str | None = None  # an intrinsic that indexes a register of operands, and so decodes 4-bit codes

    def __post_init__(self) -> None:
        assert all(name in FORMATS for pair in self.accepts for name in pair)
        assert all(columns % self.lanes == 0 for _, columns in self.tiles)

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 else 16

    @property
    def intrinsics(self) -> set[str]:
        return {name for name in (self.intrinsic, self.widening, self.lookup) if name}

    def decoded(self, format: Format) -> Format:
        """What an operand in `format` is once it is ready to be multiplied."""
        wide = [each for each in FORMATS.values() if each.type == self.operand]
        return next((each for each in wide if each.is_unsigned == format.is_unsigned), wide[0])

    def decode_steps(self, format: Format) -> float:
        """About how many instructions make one vector of operands from weights in `format`."""
        if format.type == self.operand:
            return 0
        if format.bits == 4:
            return 1.5 if self.lookup or self.accumulator != "f32" else 3
        if self.accumulator != "f32" or not format.is_code:
            return 1
        return (2 if format.is_integer else 5) * self.group + self.group - 1

    def registers_for(self, tile: Tile, weights: Format) -> int:
        """The sums, a row of weights, one broadcast activation, and what decoding and adding need."""
        rows, vectors = tile[0], tile[1] // self.lanes
        needed = (rows + 1) * vectors + 1 + (not self.accumulates) + bool(self.widening)
        if weights.bits == 4:
            return needed + vectors + 1  # the words, which outlive a step, and a mask or a table
        return needed + (3 if weights.name == "fp8" else 0)

    def chains_for(self, tile: Tile, weights: Format) -> int:
        """How many copies of the tile's sums it takes to hide the latency. A long decode hides half of it."""
        chains = self.chains // 2 if self.decode_steps(weights) >= 3 else self.chains
        return max(chains // (tile[0] * tile[1] // self.lanes), 1)

    def holds_totals(self, tile: Tile, weights: Format) -> bool:
        """Whether a second set of sums fits, for the totals of rescaled blocks."""
        partial = self.registers_for((tile[0] * self.chains_for(tile, weights), tile[1]), weights)
        return partial + tile[0] * tile[1] // self.lanes <= self.registers


def _pairs(activations: str, weights: str) -> Pairs:
    return frozenset(itertools.product(activations.split(), weights.split()))


_TO_BF16 = _pairs("bf16 fp8", "bf16 fp8 s8 u8 s4 u4")
_TO_F32 = _pairs("f32 bf16 f16 fp8 s8 u8", "f32 bf16 f16 fp8") | _pairs("f32 bf16 f16 fp8", "s8 u8 s4 u4")
_MIXED_SIGNS = _pairs("u8", "s8 u4") | _pairs("s8", "u8 u4")
_TO_S16 = _pairs("u8 s8", "s8 u8 u4")
_NIBBLES = _pairs("s8", "u4")  # with full bytes of weights, the 16-bit sum of two products would saturate

_ZMM_TILES = ((6, 64), (8, 48), (5, 80), (12, 32), (8, 32), (8, 16))
_YMM_TILES = ((6, 16), (8, 8))  # 4x24 would need all 16 registers, and LLVM then spills one

INSTRUCTIONS = {
    instruction.name: instruction
    for instruction in (
        Instruction(
            "vdpbf16ps.512",
            operand="bf16",
            accepts=_TO_BF16,
            lanes=16,
            group=2,
            features=("avx512bf16",),
            intrinsic="llvm.x86.avx512bf16.dpbf16ps.512",
            tiles=_ZMM_TILES,
            lookup="llvm.x86.avx512.permvar.hi.512",
        ),
        Instruction(
            "vfmadd231ps.512",
            operand="f32",
            accepts=_TO_F32,
            lanes=16,
            group=1,
            features=("avx512f",),
            intrinsic=None,
            tiles=_ZMM_TILES,
            lookup="llvm.x86.avx512.permvar.sf.512",
        ),
        Instruction(
            "vfmadd231ps.256",
            operand="f32",
            accepts=_TO_F32,
            lanes=8,
            group=1,
            features=("fma",),
            intrinsic=None,
            tiles=_YMM_TILES,
            unroll=4,  # twelve FMAs a step leave a 4-wide core no slots for the loop's own instructions
        ),
        Instruction(
            "vpdpbusd.512",
            operand="i8",
            accepts=_MIXED_SIGNS,
            lanes=16,
            group=4,
            features=("avx512vnni",),
            intrinsic="llvm.x86.avx512.vpdpbusd.512",
            tiles=_ZMM_TILES,
            fetch_slots=0.5,  # its layers are quick enough that the weights often still come from L3
            accumulator="i32",
        ),
        Instruction(
            "vpdpbusd.256",
            operand="i8",
            accepts=_MIXED_SIGNS,
            lanes=8,
            group=4,
            features=("avxvnni",),
            intrinsic="llvm.x86.avx512.vpdpbusd.256",
            tiles=_YMM_TILES,
            accumulator="i32",
        ),
        Instruction(
            "vpmaddubsw.512",
            operand="i8",
            accepts=_NIBBLES,
            lanes=16,
            group=4,
            features=("avx512bw",),
            intrinsic="llvm.x86.avx512.pmaddubs.w.512",
            tiles=_ZMM_TILES,
            chains=2,
            accumulator="i32",
            accumulates=False,
            widening="llvm.x86.avx512.pmaddw.d.512",
        ),
        Instruction(
            "vpmaddwd.512",
            operand="i16",
            accepts=_TO_S16,
            lanes=16,
            group=2,
            features=("avx512bw",),
            intrinsic="llvm.x86.avx512.pmaddw.d.512",
            tiles=_ZMM_TILES,
            chains=2,
            accumulator="i32",
            accumulates=False,
        ),
        Instruction(
            "vpmaddubsw.256",
            operand="i8",
            accepts=_NIBBLES,
            lanes=8,
            group=4,
            features=("avx2",),
            intrinsic="llvm.x86.avx2.pmadd.ub.sw",
            tiles=_YMM_TILES,
            chains=2,
            accumulator="i32",
            accumulates=False,
            widening="llvm.x86.avx2.pmadd.wd",
        ),
        Instruction(
            "vpmaddwd.256",
            operand="i16",
            accepts=_TO_S16,
            lanes=8,
            group=2,
            features=("avx2",),
            intrinsic="llvm.x86.avx2.pmadd.wd",
            tiles=_YMM_TILES,
            chains=2,
            accumulator="i32",
            accumulates=False,
        ),
    )
}
