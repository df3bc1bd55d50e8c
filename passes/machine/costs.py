"""The cost model of a CPU, which the blocking rules and the tuner share.

Its unit is a slot: the time in which a core issues one vector multiply-accumulate.
"""

from .encodings import Encoding
from .instruction import Instruction, Tile

# In a micro-kernel's loop, in slots.
_LOAD, _SLOW_LOAD = 1.25, 2.1  # for each load, where the loads bound the loop
_SLOW_FETCH = 0.5  # in place of an instruction's `fetch_slots`, on a core whose loads are slow
_BROADCAST = 0.1  # of an activation, which comes mostly from L1
_TOTAL_IN_L1 = {"f32": 0.1, "i32": 2.5}  # for each total and block; the next block waits for an integer's conversion
TILE_MULTIPLY = 32  # one instruction of a matrix unit
ROUND_A_TILE = 40  # to enter and leave a micro-kernel, besides the loads and stores of its sums

# To decode a vector of weights, in slots.
_SPARE_STEPS = 3  # instructions that a core's spare pipes hide
_HIDDEN_STEP, _EXPOSED_STEP = 0.1, 0.6  # for each instruction after the first, and more for each that is not hidden
_WIDENING = 0.35  # by a shift and an extension, for which no pipe is spare; each further one takes a whole slot
BUFFERING = 4  # to store the vector and load it from L2; half as much for narrow vectors of floats

# For a few columns with AVX2, in columns of a panel.
DOT, PANEL_EDGE, WIDENED_ROW = 1.5, 1, 4  # a column by dot products; a panel's broadcasts; a copy of 16-bit rows in f32

# Between caches and cores.
FROM_L2, FROM_L3, FROM_MEMORY = 16, 8, 3  # bytes that reach a core in one slot
UNHIDDEN = 0.25  # the part of the lesser of arithmetic and streaming that the greater does not cover
EDGE = 6  # multiply-accumulates that it costs to load one element of a block's row or column
STAGED_EDGE = 4 * EDGE  # the same for a row that is copied for a matrix unit, which meanwhile idles
LAZY_EDGE = 4 * EDGE  # the same for a row that each block computes again, as a norm's
FRESH_EDGE = 8 * EDGE  # the same for a row that another core has just written
HAND_OFF = 4000  # slots to wake the threads and wait for them
IDLE_THREADS = 0.3  # the weight of an uneven share of panels, which only calls with few rows feel


def decode_cost(instruction: Instruction, weights: Encoding, slots_each: int) -> float:
    """Counts the slots lost to decoding one vector of weights in registers."""
    steps = instruction.decode_steps(weights)
    if slots_each:
        return steps * slots_each
    if not instruction.accumulates:
        return steps / 2  # a slot is two instructions, and the adds leave no pipe to spare
    # Only the widest conversion costs a pipe.
    is_free = weights.name in ("f16", "bf16") and instruction.has_short_vectors
    widens = steps and not instruction.looks_up(weights) and instruction.operand != "i8" and not is_free
    widening = _WIDENING + max(steps - 2, 0) if widens else 0
    return _HIDDEN_STEP * max(steps - 1, 0) + _EXPOSED_STEP * max(steps - _SPARE_STEPS, 0) + widening


def quantized_slots(
    instruction: Instruction, weights: Encoding, slots_each: int, block: int | None, tile: Tile
) -> float:
    """Counts the slots that one step of `tile` spends on decoding, and on blocks' totals that live in L1."""
    vectors = tile[1] // instruction.lanes
    slots = vectors * decode_cost(instruction, weights, slots_each)
    if block and not instruction.holds_totals(tile, weights):
        each = _TOTAL_IN_L1[instruction.accumulator] / instruction.in_a_step(weights, block)
        slots += tile[0] * vectors * each * instruction.group / block
    return slots


def rescale_slots(instruction: Instruction, block: int, by_row: int, by_column: int, tile: Tile) -> float:
    """Counts the slots that one step of `tile` spends on loading each block's parameters."""
    loads = by_row * tile[0] + by_column * tile[1] // instruction.lanes
    return loads * instruction.parameter_slots * instruction.group / block


def step_slots(instruction: Instruction, tile: Tile, has_slow_loads: bool) -> float:
    """Counts the issue slots of one step of K."""
    height, vectors = tile[0], tile[1] // instruction.lanes
    is_slow = has_slow_loads and instruction.operand == "f32"
    each_load, fetch = (_SLOW_LOAD, _SLOW_FETCH) if is_slow else (_LOAD, instruction.fetch_slots)
    loads = _BROADCAST * height + fetch * vectors
    # Bound by arithmetic, by latency or, if the tile is narrow, by the load ports.
    return max(height * vectors, instruction.chains, each_load * (height + vectors)) + loads
