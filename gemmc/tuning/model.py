"""A cheap estimate of a candidate's time, in issue slots. It only has to say which are worth timing."""

from typing import NamedTuple

from ..passes.core.integers import ceildiv, round_up
from ..passes.machine import blocking
from ..passes.machine.blocking import Budgets, Grid, share
from ..passes.machine.formats import FORMATS
from ..passes.machine.instruction import Instruction, Tile
from ..passes.machine.target import Target
from .problem import Problem

# Bytes that reach a core in one slot.
_FROM_L2, _FROM_L3, _FROM_MEMORY = 16, 8, 3
_HAND_OFF = 4000  # slots to wake the threads and wait for them
_TILE_MULTIPLY = 32  # slots, against one for a vector instruction
_ROUND_A_TILE = 40  # slots to enter and leave a micro-kernel, besides those for its sums


class Blocks(NamedTuple):
    """A candidate with nothing left to the rules."""

    instruction: Instruction
    tile: Tile
    grid: Grid
    cache: tuple[int, int, int]


def lhs_bits(problem: Problem, instruction: Instruction) -> int:
    return instruction.decoded(FORMATS[problem.activations]).bits


def estimate(problem: Problem, target: Target, m: int, blocks: Blocks) -> float:
    instruction, (mr, nr), grid, (mc, nc, kc) = blocks
    weights, budgets = problem.members[0], Budgets(*target.budgets)
    format, n = FORMATS[weights.format], sum(round_up(each.n, nr) for each in problem.members)
    rows, columns, depth = ceildiv(m, grid.m), share(n, grid.n, nr), ceildiv(problem.k, grid.k)
    row_blocks, depth_blocks, panels = ceildiv(rows, mc), ceildiv(depth, kc), columns // nr
    row_tiles = row_blocks * ceildiv(ceildiv(rows, row_blocks), mr)
    tile = ceildiv(rows, row_tiles), nr

    if instruction.on_tiles:
        step: float = instruction.sums_for(tile) * _TILE_MULTIPLY
    else:
        each = instruction.in_a_step(weights.block) / instruction.rows
        step = blocking.step_slots(instruction, tile, target.has_slow_loads) * each
        step += blocking.quantized_slots(instruction, format, target.decode_cost, weights.block, tile)
    ends = depth_blocks * (_ROUND_A_TILE + 2 * tile[0] * nr // instruction.lanes)
    arithmetic = row_tiles * panels * (step * depth / (instruction.group * instruction.depth) + ends)

    lhs_bytes, panel_bytes = (
        min(mc, rows) * min(kc, depth) * lhs_bits(problem, instruction) / 8,
        kc * nr * format.bits / 8,
    )
    is_resident = lhs_bytes + panel_bytes <= budgets.rows + budgets.weights
    passes = ceildiv(columns, nc) if is_resident and depth_blocks > 1 else 1 if is_resident else panels
    traffic = row_blocks * depth_blocks * passes * lhs_bytes / _FROM_L3
    sums_fit = 4 * min(mc, rows) * min(nc, columns) <= budgets.rows
    traffic += (
        8 * rows * columns * ((depth_blocks - 1) / (_FROM_L2 if sums_fit else _FROM_L3) + (grid.k > 1) / _FROM_L3)
    )
    streaming = row_blocks * columns * depth * format.bits / 8 / _FROM_MEMORY

    turns = ceildiv(problem.products * grid.threads, target.threads)
    one_task = max(arithmetic, streaming) + min(arithmetic, streaming) / 4 + traffic
    return turns * one_task + _HAND_OFF * ((problem.products * grid.threads > 1) + (grid.k > 1))
