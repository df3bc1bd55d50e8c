"""What the passes know about a multiply-accumulate instruction. `instructions.py` has the table of them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from .encodings import Encoding
from .formats import FORMATS, Format

Tile = tuple[int, int]
Pairs = frozenset[tuple[str, str]]

# More rows than a cache has ways evict each other when their stride is near a multiple of 4096 bytes.
_MOST_UNPADDED_ROWS = 8
FP8_LOOKUP_FEATURE = "avx512vbmi"
_LOOKUPS = "lookup", "half_lookup", "plane_lookup", "byte_lookup", "bf16_lookup", "fp8_lookup"
ROW_PADDING = 16  # elements; keeps the rows of a staged block out of each other's cache sets
_LINE_BITS = 512
_MOST_WRITTEN_OUT = 192  # products in a block with no loop; more would crowd a cache of 1,536 decoded instructions
_MOST_UNROLLED = 32  # the same for a dot product that adds by itself
_MOST_S16, _MOST_BYTE = 2**15 - 1, 128


class ForDenormals(NamedTuple):
    """The intrinsics that it takes to multiply codes as denormal numbers."""

    read_mode: str  # of the thread's floats, into memory
    write_mode: str
    multiply_bytes: str  # unsigned by signed, and add the products in pairs


@dataclass(frozen=True)
class Instruction:
    """`sums[row, lane] += sum(a[row, i] * b[lane, i] for i in range(group))`: one output channel in each lane."""

    name: str
    operand: str  # the type that it multiplies; operands stored in another are decoded first
    accepts: Pairs  # formats of the activations and the weights that decode to its operands exactly
    lanes: int
    registers: int
    group: int  # how many consecutive K it sums at once, and so how weights are packed
    features: tuple[str, ...]
    tiles: tuple[Tile, ...]  # register tiles worth trying, as rows x columns
    intrinsic: str | None = None  # None is plain arithmetic, from which LLVM selects it
    rows: int = 1  # of activations that it takes at once
    depth: int = 1  # groups that it takes at once; only a matrix unit takes several
    reach: int = 1  # groups of a row that one load brings, for an instruction that can pick one from a register
    chains: int = 8  # independent sums needed to hide its latency
    unroll: int = 1  # K steps in one trip of a full tile's loop
    fetch_slots: float = 0.18  # what loading a vector of weights from L2 costs, in issue slots
    parameter_slots: float = 0  # the same for a scale or an offset of one block, where it was measured to count
    accumulator: str = "f32"
    accumulates: bool = True  # otherwise it gives only the products, and an add follows
    unsigned_first: bool = False  # whether it wants an unsigned and a signed operand, in that order
    widening: str | None = None  # an intrinsic that, multiplying by ones, adds its 16-bit results in pairs
    lookup: str | None = None  # an intrinsic that indexes a register of operands or of their bytes, to decode codes
    half_lookup: str | None = None  # one that indexes only 8 operands, so that a table of 16 takes two
    plane_lookup: str | None = None  # one that indexes 16 bytes of operands, for a core on which that one is slow
    byte_lookup: str | None = None  # one that indexes 16 bytes, for a table of integers
    bf16_lookup: str | None = None  # the same, which picks the bytes of eight bf16 to make f32 of them
    fp8_lookup: str | None = None  # one that indexes 128 bytes, which a CPU has only with `FP8_LOOKUP_FEATURE`
    for_denormals: ForDenormals | None = None  # on a core that multiplies those at full speed

    def __post_init__(self) -> None:
        assert all(name in FORMATS for pair in self.accepts for name in pair)
        assert all(rows % self.rows == 0 and columns % self.lanes == 0 for rows, columns in self.tiles)

    @property
    def intrinsics(self) -> set[str]:
        named = {name for field in ("intrinsic", "widening", *_LOOKUPS) if (name := getattr(self, field))}
        return named.union(self.for_denormals or ())

    @property
    def on_tiles(self) -> bool:
        """Whether it is a matrix unit's, with operands that come from memory into tile registers."""
        return self.depth > 1

    @property
    def has_short_vectors(self) -> bool:
        """Whether they have 256 bits at most, so that it takes weights half as fast as AVX-512 does."""
        return self.lanes < 16

    @property
    def decodes_in_registers(self) -> bool:
        """Whether it can take weights that were decoded just now. Otherwise they are decoded into a buffer."""
        return not self.on_tiles

    @property
    def staging(self) -> tuple[int, int, int]:
        """For a buffer of activations: what its height and its width are rounded up to, and the padding of a row."""
        line = _LINE_BITS // self.decoded(FORMATS["s8"]).bits
        # A tile is always read whole. Its rows each start a cache line, an odd number of lines apart.
        return (self.rows, 2 * line, line) if self.on_tiles else (1, 1, line)

    def takes(self, activations: Format, weights: Encoding) -> bool:
        """Whether both decode to its operands exactly."""
        return (activations.name, weights.holder(activations.is_integer)) in self.accepts

    def usable_tiles(self, activations: Format, weights: Encoding, is_blocked: bool) -> list[Tile]:
        """Lists its tiles, each as tall as the registers that decoding and rescaling leave allow."""
        rows_are_padded = activations.type != self.operand or self.on_tiles
        listed = [tile for tile in self.tiles if rows_are_padded or tile[0] <= _MOST_UNPADDED_ROWS]
        with_totals = (False, True) if is_blocked and not self.on_tiles else (False,)
        return [self.tallest(tile, weights, is_blocked, totals) for totals in with_totals for tile in listed]

    def narrower_than(self, columns: int) -> range:
        """Lists the counts of a panel's first columns that it can multiply without the others."""
        return range(self.lanes, columns if self.rows == 1 else 0, self.lanes)

    def after_decoding(self, tile: Tile, weights: Encoding, block: int | None, stays_blocked: bool) -> Tile:
        """Gives `tile` back the rows that it lost to decoding and rescaling, once a panel is decoded ahead of it."""
        wide, is_blocked = self.widened(weights), bool(block)
        for listed in (each for each in self.tiles if each[1] == tile[1] and each[0] <= _MOST_UNPADDED_ROWS):
            with_totals = (False,) if stays_blocked else (False, True)
            if any(tile[0] == self.tallest(listed, weights, is_blocked, totals)[0] for totals in with_totals):
                rows, columns = self.tallest(listed, wide, is_blocked and stays_blocked)
                has_runs = self.narrow_depth(wide) > self.group and not self.sums_narrow(wide, block)
                while has_runs and rows > 1 and not self.holds_two_steps((rows, columns), wide):
                    rows -= 1
                return rows, columns
        return tile

    def in_plain_code(self) -> Self:
        """Returns a stand-in that gives the same sums from the same packed weights, for a CPU that lacks it."""
        absent: dict[str, Any] = dict.fromkeys(("intrinsic", "widening", "for_denormals", *_LOOKUPS))
        return replace(self, **absent, rows=1, reach=1, unroll=1)

    def narrow_depth(self, weights: Encoding) -> int:
        """Returns how much of K its 16-bit results can add up before they must be widened, if it has such."""
        return _MOST_S16 // (2 * _MOST_BYTE * self._most(weights)) * self.group if self.widening else 0

    @staticmethod
    def _most(weights: Encoding) -> int:
        return weights.most or weights.numbers.high

    def sums_narrow(self, weights: Encoding, block: int | None) -> bool:
        """Whether a block of K is short enough to be summed in 16 bits, and widened once."""
        return bool(block and block <= self.narrow_depth(weights))

    def writes_out(self, tile: Tile, block: int | None) -> bool:
        """Whether a block gets no loop of its own. Where an add follows each product, no slot is left for one."""
        has_adds = self.intrinsic and not self.accumulates
        return bool(has_adds and block and self.sums_for(tile) * block <= _MOST_WRITTEN_OUT * self.group)

    def unrolls(self, sums: int, block: int) -> bool:
        """Whether a block for so few sums is shorter without a loop, and the copies that hide its latency there.

        The core hides it with the next block, which starts its sums anew.
        """
        return self.unsigned_first and self.accumulates and sums * block <= _MOST_UNROLLED * self.group

    def in_a_step(self, weights: Encoding, block: int | None) -> int:
        """Counts the instructions that add one step's products to a vector of sums."""
        return 1 + (not self.accumulates) + bool(self.widening and not self.sums_narrow(weights, block))

    def decoded(self, format: Format) -> Format:
        """Returns what an operand in `format` is once it is ready to be multiplied."""
        wide = [each for each in FORMATS.values() if each.type == self.operand]
        return next((each for each in wide if each.is_unsigned == format.is_unsigned), wide[0])

    def widened(self, weights: Encoding) -> Encoding:
        """Returns the encoding of weights that have been decoded."""
        return Encoding(self.decoded(weights.numbers), most=self._most(weights) if self.narrow_depth(weights) else 0)

    def looks_up(self, weights: Encoding) -> bool:
        """Whether `lookup` decodes them."""
        return bool(self.lookup) and weights.bits <= 4

    def decode_steps(self, weights: Encoding) -> float:
        """Estimates how many instructions make one vector of operands from the weights' codes."""
        codes = weights.codes
        if codes.type == self.operand:
            return 0
        joining = 2 * (_pieces_of_a_code(weights.packed(1, self.group)) - 1) if weights.is_sub_byte else 0
        if weights.table and self.accumulator != "f32":
            return (2.5 if self.operand == "i8" else 4.5) if self.byte_lookup else len(weights.table) + 2 * codes.bits
        if weights.is_sub_byte and (self.looks_up(weights) or self.accumulator != "f32"):
            return joining + (1.5 if self.group * self.decoded(codes).bits == 32 else 4)
        if weights.table:
            return 5 if self.half_lookup else len(weights.table) + 2 * codes.bits
        if self.accumulator != "f32" or not codes.is_code:
            return 1
        return (3 if weights.is_sub_byte else 2 if codes.is_integer else 5) * self.group + self.group - 1 + joining

    def sums_for(self, tile: Tile) -> int:
        """Counts the registers that hold one copy of the tile's sums."""
        blocks = -(-tile[0] // self.rows) * (tile[1] // self.lanes)
        return blocks if self.on_tiles else blocks * self.rows

    def registers_for(self, tile: Tile, weights: Encoding) -> int:
        """Counts the registers for the sums, the operands, and what decoding and adding need."""
        vectors = tile[1] // self.lanes
        if self.on_tiles:
            return self.sums_for(tile) + -(-tile[0] // self.rows) + vectors
        # One side stays in registers while the other passes through: the weights, unless activations are picked.
        operands = vectors + 1 if self.reach == 1 else tile[0] + 2
        needed = self.sums_for(tile) + operands + (not self.accumulates) + bool(self.widening)
        if self.reach > 1 and weights.codes.is_code and weights.codes.type != self.operand:
            needed += 3  # LLVM decodes several vectors at a time
        if weights.is_sub_byte:  # the words, which outlive a step, and a mask or a table, which may be in parts
            tables = 2 if self.byte_lookup else 1 if self.half_lookup else 3  # the halves are loaded when needed
            constants = tables if weights.table and not self.lookup else min(weights.words, 2)
            return needed + vectors + constants
        return needed + (3 if weights.codes.name == "fp8" else 0)

    def can_run(self, tile: Tile, weights: Encoding) -> bool:
        is_whole = tile[0] % self.rows == tile[1] % self.lanes == 0
        return is_whole and self.registers_for(tile, weights) <= self.registers

    def tallest(self, tile: Tile, weights: Encoding, is_blocked: bool = False, with_totals: bool = False) -> Tile:
        """Returns `tile`, less the rows whose registers go to decoding, to rescaling, and to resident totals."""
        spare = is_blocked and not self.on_tiles and not self.widening  # which is done with its own by then
        for rows in range(tile[0], self.rows, -self.rows):
            fits = self.registers_for((rows, tile[1]), weights) + spare <= self.registers
            if fits and (not with_totals or self.holds_totals((rows, tile[1]), weights)):
                return rows, tile[1]
        return self.rows, tile[1]

    def latency_in_sums(self, weights: Encoding) -> int:
        """Counts the independent sums that hide its latency. A long decode hides half of it."""
        return self.chains // 2 if self.decode_steps(weights) >= 3 else self.chains

    def chains_for(self, tile: Tile, weights: Encoding, is_blocked: bool) -> int:
        """Counts the copies of the tile's sums. It rounds up where they fit, and are added up only once."""
        sums, wanted = self.sums_for(tile), self.latency_in_sums(weights)
        has_room = not is_blocked and self.registers_for(tile, weights) + wanted // sums * sums <= self.registers
        return -(-wanted // sums) if has_room else max(wanted // sums, 1)

    def holds_totals(self, tile: Tile, weights: Encoding) -> bool:
        """Whether a second set of sums fits, for the totals of rescaled blocks."""
        copies = self.chains_for(tile, weights, is_blocked=True)
        return not self.on_tiles and self.registers_for(tile, weights) + copies * self.sums_for(tile) <= self.registers

    def holds_two_steps(self, tile: Tile, weights: Encoding) -> bool:
        """Whether a second step's weights fit, and one row's sums of 16 bits. A word of codes serves both steps."""
        more = 0 if weights.is_sub_byte else 2 * (tile[1] // self.lanes) - 1
        return self.registers_for(tile, weights) + more <= self.registers


def _pieces_of_a_code(packed: Encoding) -> float:
    return sum(len(packed.pieces(k)) for k in range(packed.least_group)) / packed.least_group
