"""The multiply-accumulate instructions, one record each."""

from dataclasses import dataclass

Tile = tuple[int, int]


@dataclass(frozen=True)
class Instruction:
    """`sums[lane] += sum(a[i] * b[lane, i] for i in range(group))`: one output channel in each lane."""

    name: str
    operand: str  # the type that it multiplies; operands stored in another are decoded first
    accepts: tuple[str, ...]  # storage types that decode to `operand` exactly
    lanes: int
    group: int  # how many consecutive K it sums at once, and so how weights are packed
    features: tuple[str, ...]
    intrinsic: str | None  # None is `vector.fma`
    chains: int  # independent sums needed to hide its latency
    tiles: tuple[Tile, ...]  # register tiles worth trying, as rows x columns
    unroll: int = 1  # K steps in one trip of a full tile's loop
    accumulator: str = "f32"

    def __post_init__(self) -> None:
        assert self.operand in self.accepts
        assert all(columns % self.lanes == 0 for _, columns in self.tiles)

    def registers_for(self, tile: Tile) -> int:
        """The sums, a row of weights and one broadcast activation."""
        rows, columns = tile
        return (rows + 1) * (columns // self.lanes) + 1


_FLOATS = ("f32", "bf16", "f16")
_ZMM_TILES = ((6, 64), (8, 48), (5, 80), (12, 32), (8, 32), (8, 16))

INSTRUCTIONS = {
    instruction.name: instruction
    for instruction in (
        Instruction(
            "vdpbf16ps.512",
            operand="bf16",
            accepts=("bf16",),
            lanes=16,
            group=2,
            features=("avx512bf16",),
            intrinsic="llvm.x86.avx512bf16.dpbf16ps.512",
            chains=8,
            tiles=_ZMM_TILES,
        ),
        Instruction(
            "vfmadd231ps.512",
            operand="f32",
            accepts=_FLOATS,
            lanes=16,
            group=1,
            features=("avx512f",),
            intrinsic=None,
            chains=8,
            tiles=_ZMM_TILES,
        ),
        Instruction(
            "vfmadd231ps.256",
            operand="f32",
            accepts=_FLOATS,
            lanes=8,
            group=1,
            features=("fma",),
            intrinsic=None,
            chains=8,
            tiles=((6, 16), (8, 8)),  # 4x24 would need all 16 registers, and LLVM then spills one
            unroll=4,  # twelve FMAs a step leave a 4-wide core no slots for the loop's own instructions
        ),
    )
}
