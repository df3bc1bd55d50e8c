"""The rules that choose the register, thread and cache blocks. All are pure functions of sizes."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..core import winograd
from ..core.integers import ceildiv, round_up
from . import costs
from .encodings import Encoding
from .formats import Format
from .instruction import Instruction, Tile

# A thread must have this many multiply-accumulates (a few microseconds) to be worth its hand-off.
THREAD_GRAIN = 1 << 18
_PIECE_GRAIN, _MOST_PIECES, _PIECES_COST = 8 * THREAD_GRAIN, 4, 0.015  # the last as a part of the whole time
ELEMENTWISE_GRAIN = 1 << 14
_MOST_SLIDING_TAPS = 32  # in a line, all of which are written out
_L1_ELEMENTS = 1 << 12
# Below this many rows the time goes into reading the weights, not into arithmetic.
STREAMING_ROWS = 3
COLUMNS_IN_PLACE = 2048  # whose sums, for that many rows, stay in L1
_COLUMNS_OF_DOTS, _DEPTH_OF_DOTS = 6, 128  # whose sums for two rows fit in 16 registers; the K that repays their folds
MIN_K_SLICE = 256
TYPICAL_SIZE = 768  # stands for a dynamic N where a choice must be made at compile time
# Storing and reloading the sums costs under 1% at this depth; more only crowds out rows.
_MAX_KC = 2048
_ROW_OF_A_SQUARE = 2048  # bytes
_NARROW_PANEL, _LEAST_SIDE = 16, 192  # columns, and the rows that a deep panel of so few must serve
_SHALLOW = 128  # of K
# With fewer rows in a block, the weights cannot arrive from memory as fast as they are used.
_MIN_RESIDENT_ROWS = 96
FEW_DOZEN_ROWS = 48  # up to so many overlap better with memory if their weights come in small blocks
_LEAST_SAVING = 0.05  # of the whole time; less is not worth a second micro-kernel
_LEAST_PADDING, _LEAST_TO_NARROW = 0.03, 1 << 15  # the same for padding, which is a part of N; and the fewest weights
_LEAST_STREAM = 8 << 10  # bytes; a shorter one ends before the hardware's prefetcher has caught up with it
# Bytes: memory's latency times its bandwidth, with room to spare and without.
_FAR_AHEAD, _NEAR_AHEAD = 8 << 10, 4 << 10
_ONE_STREAM_AHEAD = 6 << 10  # on a core that takes one stream; with 4 or 8 KiB, Zen 5 reads 3% less
TURN, PARAMETERS_AHEAD_OF_RUNS = 1 << 10, 256  # bytes; with a turn of several KiB the hardware sees only one stream
# Bytes: a panel whose own streams are long enough, and the least weights that are worth a kernel for runs of panels.
_LONG_PANEL, _LEAST_RUNS = 256 << 10, 96 << 10
# Of codes that are multiplied as denormals: the K that is written out, the most that is one sum, and fp8's panel.
TRIP_OF_DENORMALS, _BLOCK_OF_DENORMALS, COLUMNS_OF_FP8 = 32, 128, 16
_CACHE_WAY = 4096  # bytes, in L1
_COLUMNS_TO_PAD = 384  # for each thread; with fewer, copying the activations costs more than it saves
KEYS, _ROWS_OF_SCORES = 256, 24  # the scores of so many keys and rows take 24 KiB
_FEWER_ROWS_OF_SCORES = 12  # leave L1 room for keys and values, which AVX-512 would read from L2 twice as fast

STREAMED_KEYS = 512  # of a block that is read in place. Memory idles during each block's softmax.
KEYS_IN_TURN, VALUES_AHEAD = 8, 4 << 10  # of such values: the rows that one panel takes at once, and the bytes fetched
_MOST_QUERY_ROWS = 1536  # for which packing the keys and values takes 1% of the time
ROWS_OF_A_CACHE_READ = 16  # whose products take as long as reading keys and values, which one token finds in no cache
HEAD_COST = 1 << 16  # multiply-accumulates that take as long as starting and finishing a head
KEYS_OF_A_SLICE = 64  # the fewest that are worth a thread's merging its state
_WINOGRAD_WIDTH, _WINOGRAD_PIXELS, _LEAST_PATCHES = 16, 80, 60


def share(extent: int, parts: int, granule: int) -> int:
    """Returns the largest of `parts` near-equal pieces of `extent`, in whole granules."""
    return round_up(ceildiv(extent, parts), granule)


def rows_to_decode_panels(instruction: Instruction, weights: Encoding, slots_each: int, tile_rows: int) -> int | None:
    """Returns from how many rows it pays to decode a panel into a buffer once, rather than in each row tile."""
    saved_by_a_row = costs.decode_cost(instruction, weights, slots_each) / tile_rows
    is_narrow = instruction.has_short_vectors and instruction.operand == "f32"
    once = instruction.decode_steps(weights) + costs.BUFFERING / (2 if is_narrow else 1)
    # Memory idles while a panel is decoded, and two tiles are too soon done to fetch the next.
    return max(math.ceil(once / saved_by_a_row), 2 * tile_rows + 1) if saved_by_a_row > _LEAST_SAVING else None


def decoding_tile(instruction: Instruction, weights: Encoding, is_blocked: bool, tile: Tile) -> Tile | None:
    """Returns the tile in which the rows that whole tiles leave over decode a panel, if its registers allow that."""
    lower = instruction.tallest(tile, weights, is_blocked)
    gains = instruction.lanes == 8 and instruction.decode_steps(weights) <= 2  # a longer decode hides its own stores
    return lower if gains and lower[0] >= tile[0] - 1 else None


def register_tile(tiles: list[Tile], rows: int | None, n: int, threads: int, slots: Callable[[Tile], float]) -> Tile:
    """Picks the tile that costs least for a row, from its `slots` in a step of K, its padding and its idle threads."""

    def cost(tile: Tile) -> float:
        used = min(tile[0], rows or tile[0]), tile[1]
        panels = ceildiv(n, tile[1])
        imbalance = round_up(panels, threads) / panels if panels > threads else 1
        return slots(used) / used[0] * panels * (1 + costs.IDLE_THREADS * (imbalance - 1))

    return min(tiles, key=cost)


def last_columns(instruction: Instruction, tile: Tile, m: int | None, n: int, k: int) -> int | None:
    """Returns how many columns of the last panel to multiply, if its padding is worth a second micro-kernel."""
    last = round_up(n % tile[1], instruction.lanes)
    is_large = n * k >= _LEAST_TO_NARROW and (m is None or m > tile[0])
    gains = is_large and tile[1] - last >= _LEAST_PADDING * n
    return last if gains and last in instruction.narrower_than(tile[1]) else None


def columns_of_dots(n: int) -> int:
    """Returns how many of so few columns take their dot products together."""
    return ceildiv(n, ceildiv(n, _COLUMNS_OF_DOTS))


def gains_by_dots(instruction: Instruction, n: int, k: int | None, activations: Format) -> bool:
    """Whether dot products in f32 beat a padded panel of so few columns, and the copy that widens rows for it."""
    lanes = instruction.lanes
    if instruction.on_tiles or n > 2 * _COLUMNS_OF_DOTS:
        return False
    if 2 * n * instruction.group <= lanes:
        return True
    panel = round_up(n, lanes) + costs.PANEL_EDGE + costs.WIDENED_ROW * (activations.bits < 32)
    is_measured = lanes == 8 and (k or 0) >= _DEPTH_OF_DOTS
    return is_measured and costs.DOT * round_up(n, columns_of_dots(n)) <= panel


def least_rows(instruction: Instruction, weights: Encoding, tile: Tile) -> int:
    """Returns the rows that a tile keeps when they are divided, so that a late load leaves other sums to work on."""
    rows = instruction.latency_in_sums(weights) // instruction.sums_for((1, tile[1])) + 1
    return rows if (tile[0] + 2) // 2 < rows < tile[0] else 0


def streams(instruction: Instruction, height: int, is_blocked: bool, panel_bytes: int, most: int) -> int:
    """Returns at how many places a low tile reads its panel at once, on a core that gains from at `most` so many.

    With more rows it reads more slowly, so that fewer streams keep up.
    """
    if is_blocked:
        return 1
    most = min(most, 4 if height < STREAMING_ROWS else 1 if instruction.has_short_vectors else 2)
    return max(count for count in (1, 2, 4) if count == 1 or count <= min(most, panel_bytes // _LEAST_STREAM))


def runs_of_panels(
    instruction: Instruction, weights: Encoding, is_blocked: bool, n: int, k: int, nr: int, most: int
) -> int:
    """Returns how many runs of panels a row or two read in turn, on a core that gains from at `most` so many streams.

    Codes that take long to decode keep up with fewer, and their scales are streams too. With 0, runs gain nothing.
    """
    is_slow, column = instruction.decode_steps(weights) > 1, k * weights.bits // 8
    has_own_streams = nr * column >= _LONG_PANEL and not (is_blocked or is_slow)
    return 0 if has_own_streams or n <= nr or n * column < _LEAST_RUNS else min(most, 2 if is_slow else 3)


def rows_in_runs(instruction: Instruction, weights: Encoding, as_denormals: bool = False) -> int:
    """Returns the most rows that read runs of panels. With more, the arithmetic takes as long as one stream."""
    return 1 if instruction.decode_steps(weights) > 1 and not as_denormals else 2


def block_of_denormals(weights: Encoding, k: int, nr: int, block: int | None) -> int | None:
    """Returns the K that is summed at a time if codes are multiplied as denormals, or None if they cannot be."""
    summed = block or max(math.gcd(k, _BLOCK_OF_DENORMALS), TRIP_OF_DENORMALS)
    return summed if k % summed == 0 and takes_denormals(weights, nr, summed) else None


def takes_denormals(weights: Encoding, nr: int, block: int) -> bool:
    """Whether there is a micro-kernel that multiplies such blocks as denormals."""
    if not (weights.as_denormal and weights.layout and block):
        return False
    trip, group = math.gcd(block, TRIP_OF_DENORMALS), weights.layout.group
    return trip % group == 0 or group % block == 0 if weights.is_sub_byte else nr == COLUMNS_OF_FP8 and trip % 2 == 0


def columns_in_runs(runs: int, nr: int) -> int:
    """Returns how many columns the runs have together, so that they are equal and their sums stay in L1."""
    return round_up(COLUMNS_IN_PLACE, runs * nr)


def run_ahead_of_runs(runs: int) -> int:
    return round_up(_NEAR_AHEAD // runs, 64)


class RunAhead(NamedTuple):
    """How far a tile prefetches its own panel, since it has too few loads in flight to keep memory busy."""

    distance: int = 0  # in bytes
    only_if_alone: bool = False  # that is, if no other tile of rows has the same panel
    is_read_once: bool = False

    def of_parameter(self, bits: int, block: int, weights: Encoding) -> int:
        """Returns the bytes that reach as far along K in a parameter that has so many bits for each block."""
        return round_up((self.distance or _FAR_AHEAD) * bits // (block * weights.bits), 64)


def run_ahead_of_a_low_tile(instruction: Instruction, weights: Encoding, streams: int, most_streams: int) -> RunAhead:
    usual = _FAR_AHEAD if instruction.decode_steps(weights) > 1 else _NEAR_AHEAD if streams == 1 else 0
    return RunAhead(_ONE_STREAM_AHEAD if most_streams == streams == 1 else usual, is_read_once=True)


def run_ahead_of_a_full_tile(
    instruction: Instruction, weights: Encoding, is_from_memory: bool, most_streams: int
) -> RunAhead:
    """Such a tile has no slots to spare, unless it waits for memory."""
    if instruction.decode_steps(weights) > 1:
        return RunAhead(_FAR_AHEAD)
    is_cheap = instruction.has_short_vectors and weights.bits == 32  # more so than the branch that would skip it
    if is_from_memory and (most_streams == 1 or is_cheap):
        return RunAhead(_NEAR_AHEAD, only_if_alone=most_streams == 1, is_read_once=most_streams == 1)
    return RunAhead()


def pads_rows(m: int | None, n: int, row_bytes: int, threads: int) -> bool:
    """Whether to copy activations whose rows would all fall into the same sets of the caches."""
    is_wide = n >= _COLUMNS_TO_PAD * max(threads, 2)
    return is_wide and (m is None or m > STREAMING_ROWS) and row_bytes > 0 and row_bytes % _CACHE_WAY == 0


def repeats_rows(n: int, threads: int) -> bool:
    """Whether threads that share rows may each compute their norm, which takes as long as a few columns of N."""
    return threads <= 2 or n >= _COLUMNS_TO_PAD * threads


def rows_in_l1(width: int) -> int:
    """Returns how many rows several kernels can pass between them without leaving L1."""
    return max(_L1_ELEMENTS // width, 1)


def gains_by_sliding(taps: int, step: int) -> bool:
    """Whether to sum runs of a depthwise convolution's windows together, which lie `step` bytes apart.

    At a multiple of 1 KiB a run's pixels evict each other from L1, which takes as long as three taps save.
    """
    return (3 if step % 1024 == 0 else 1) < taps <= _MOST_SLIDING_TAPS


def columns_in_l1(taps: int, granule: int) -> int:
    """Returns how many channels of a depthwise convolution's window fit in L1, beside its weights."""
    return max(_L1_ELEMENTS // taps // granule, 1) * granule


class Grid(NamedTuple):
    """How many threads divide each of M, N and K."""

    m: int
    n: int
    k: int

    @property
    def threads(self) -> int:
        return self.m * self.n * self.k

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


def _block_cost(tall: int, wide: int, m: int, n: int, tile: Tile, row_cost: int = costs.EDGE) -> int:
    """Estimates one of `tall` x `wide` blocks. Of those with equal area, the one that loads least is cheapest."""
    rows, columns = ceildiv(m, tall), min(share(n, wide, tile[1]), n)
    return rows * columns + row_cost * rows + costs.EDGE * columns


def thread_grid(
    m: int, n: int, k: int, tile: Tile, threads: int, max_k_slices: int, row_cost: int = costs.EDGE
) -> Grid:
    """Occupies every thread with K whole if it can, else slices K as little as possible, else leaves threads idle."""
    row_tiles, panels = ceildiv(m, tile[0]), ceildiv(n, tile[1])
    slices = max(min(max_k_slices, k // MIN_K_SLICE), 1)
    worthwhile = max(m, STREAMING_ROWS) * n * k // THREAD_GRAIN

    for count in range(min(threads, worthwhile, row_tiles * panels * slices), 1, -1):
        divisors = [divisor for divisor in range(1, count + 1) if count % divisor == 0]
        for deep in itertools.takewhile(slices.__ge__, divisors):
            grids = (Grid(tall, count // deep // tall, deep) for tall in divisors if count // deep % tall == 0)
            if fitting := [grid for grid in grids if grid.m <= row_tiles and grid.n <= panels]:
                return min(fitting, key=lambda grid: _block_cost(grid.m, grid.n, m, n, tile, row_cost))
    return Grid(1, 1, 1)


def in_pieces(grid: Grid, m: int, n: int, k: int, tile: Tile, row_cost: int = costs.EDGE) -> Grid:
    """Cuts each thread's block again, where that costs little, so that a quick core can help a slow one."""

    def cost(tall: int, wide: int) -> int:
        return tall * wide * _block_cost(grid.m * tall, grid.n * wide, m, n, tile, row_cost)

    most = min(max(m, STREAMING_ROWS) * n * k // (grid.threads * _PIECE_GRAIN), _MOST_PIECES) if grid.k == 1 else 1
    cuts = ((tall, count // tall) for count in range(most, 1, -1) for tall in range(1, count + 1) if count % tall == 0)
    tall, wide = next((cut for cut in cuts if cost(*cut) <= (1 + _PIECES_COST) * cost(1, 1)), (1, 1))
    return Grid(grid.m * tall, grid.n * wide, grid.k)


def grids_to_weigh(threads: int, row_tiles: int, panels: int) -> list[Grid]:
    """Lists the ways to cut one product that a call chooses from, with the fewest pieces first."""
    counts = sorted({threads, *(1 << power for power in range(threads.bit_length()))})
    grids = (Grid(tall, count // tall, 1) for count in counts for tall in range(1, count + 1) if count % tall == 0)
    return [grid for grid in grids if grid.m <= row_tiles and grid.n <= panels]


def row_classes(tile_rows: int) -> list[int]:
    """Lists the least M of each class for which a dynamic M gets a grid of its own."""
    tiles = sorted({0, 1, 2, *(step << shift for shift in range(16) for step in (2, 3))})
    return [count * tile_rows + 1 for count in tiles]


class CacheBlocks(NamedTuple):
    mc: int
    nc: int
    kc: int
    reason: str
    resident: bool = False  # whether all the weights stay in L2


class Budgets(NamedTuple):
    """Bytes that a thread may keep in cache."""

    weights: int  # for a Kc x Nr block of weights
    rows: int  # for rows of activations over the whole of K
    square: int  # for an Mc x Nc block of sums together with Mc x Kc of activations
    tiles: int  # for a Kc x Nr block of weights that a few tiles of rows share in L1

    def streams_rows(self, nr: int) -> bool:
        """Whether rows may come from L3 for each panel of so many columns, which then costs less than to cut K."""
        return self.has_fast_l3 and nr <= _NARROW_PANEL

    @property
    def has_fast_l3(self) -> bool:
        return self.square >= 2 * self.rows


def budget_of_few_rows(budgets: Budgets, instruction: Instruction) -> int:
    """Returns the bytes of a block of weights for a few dozen rows. L2 can feed short vectors, if it is not crowded."""
    return budgets.tiles * (3 if instruction.has_short_vectors else 1)


def depth_in(budget: int, columns: int, bits: int, granule: int) -> int:
    """Returns how much of a panel's K fits in so many bytes."""
    return max(8 * budget // (columns * bits) // granule, 1) * granule


def cache_blocks(
    k: int | None,
    granules: tuple[int, int, int],
    lhs_bits: int,
    rhs_bits: int,
    budgets: Budgets,
    repacks: bool,
    n: int | None = None,
) -> CacheBlocks:
    """Picks the blocks for a thread's K and N, if known. If it `repacks`, each block of rows packs the weights."""
    mr, nr, group = granules
    is_shallow = k and n and k <= _SHALLOW and 2 * k <= n <= 8 * budgets.rows // (k * rhs_bits)
    if k and is_shallow and not repacks:
        reason = "all the weights stay in L2, and K is so short that the result must be written row by row"
        return CacheBlocks(2 * mr, nr, round_up(k, group), reason, resident=True)
    lhs_bytes, streams_rows = lhs_bits // 8, budgets.streams_rows(nr)
    deepest = depth_in(budgets.weights * (1 + (streams_rows and repacks)), nr, rhs_bits, group)
    if not streams_rows:
        deepest = min(deepest, max(_MAX_KC * max(2 // lhs_bytes, 1), group))
    k = k or 2 * (deepest := deepest // group * group)
    kc = share(k, ceildiv(k, deepest), group)
    depth = ("a panel's whole K fits" if kc >= k else "Kc x Nr of weights fills") + " its share of L2"
    rows = budgets.rows // (k * lhs_bytes) // mr * mr
    if rows >= _MIN_RESIDENT_ROWS * (4 if repacks else 1):
        return CacheBlocks(rows, nr, kc, f"{depth}, and Mc rows stay in L2 while the panels stream past")
    if kc < k and not budgets.has_fast_l3:  # it must stay in L2, where shallower rows leave it more room
        kc = min(kc, share(k, ceildiv(k * lhs_bytes, _ROW_OF_A_SQUARE), group))
    # The root of 4 side^2 + side Kc lhs_bytes = budget.
    side = (math.isqrt((kc * lhs_bytes) ** 2 + 16 * budgets.square) - kc * lhs_bytes) // 8
    side = max(side, _LEAST_SIDE * streams_rows)
    reason = "too few whole rows fit in L2, so a square of sums stays in cache"
    return CacheBlocks(max(side // mr, 1) * mr, max(side // nr, 1) * nr, kc, reason)


def panels_together(nr: int, kc: int | None, bits: int, budgets: Budgets) -> int:
    """Returns how many decoded panels a tile of rows meets in a row. For the second, its rows are no longer in L3."""
    return 2 if kc and budgets.streams_rows(nr) and kc <= depth_in(budgets.weights, 2 * nr, bits, 1) else 1


def gains_by_winograd(pixels: int | None, channels: int, filters: int) -> bool:
    """Whether its fewer products outweigh its sums of pixels, and its larger weights."""
    return min(channels, filters) >= _WINOGRAD_WIDTH and (pixels is None or pixels >= _WINOGRAD_PIXELS)


def patches_at_once(channels: int, tile: tuple[int, ...], budgets: Budgets) -> int:
    """Returns how many of Winograd's patches keep their terms and sums in L2, if that many can use each weight."""
    fitting = budgets.rows // (4 * winograd.PRODUCTS * (channels + tile[1]))
    return round_up(max(fitting, _LEAST_PATCHES), tile[0])


def attention_blocks(group: int, tile_rows: int, has_short_vectors: bool) -> tuple[int, int]:
    """Returns the queries of a run, whose scores stay in L1, and the most of a task.

    A task's rows need stay in no cache, since each is read only once for a block of keys.
    """
    rows = round_up(_ROWS_OF_SCORES, tile_rows)
    if has_short_vectors:
        rows = min(rows, round_up(_FEWER_ROWS_OF_SCORES, math.lcm(group, tile_rows)))
    run = max(rows // group, 1)
    return run, max(_MOST_QUERY_ROWS // group // run, 1) * run


def rows_of_an_expert(tile_rows: int) -> int:
    """Returns the most rows that are gathered at once. They and their results stay in L2."""
    return round_up(2 * _MIN_RESIDENT_ROWS, tile_rows)


def slices_of_an_expert(panels: int, threads: int) -> int:
    """Returns how many runs an expert's panels are cut into: two for each thread, so that a quick one can help."""
    return min(panels, 2 * threads) if threads > 1 else 1
