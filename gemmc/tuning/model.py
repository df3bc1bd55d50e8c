"""Estimates a candidate's time with `passes/machine/costs.py`, well enough to say which are worth timing."""

from typing import NamedTuple

from ..passes.core.integers import ceildiv, round_up
from ..passes.machine import costs
from ..passes.machine.blocking import Budgets, Grid, share
from ..passes.machine.formats import FORMATS
from ..passes.machine.instruction import Instruction, Tile
from ..passes.machine.target import Target
from .problem import Problem


class Candidate(NamedTuple):
    """A candidate with nothing left to the rules."""

    instruction: Instruction
    tile: Tile
    grid: Grid
    cache: tuple[int, int, int]


def lhs_bits(problem: Problem, instruction: Instruction) -> int:
    return instruction.decoded(FORMATS[problem.activations]).bits


def estimate(problem: Problem, target: Target, m: int, blocks: Candidate) -> float:
    instruction, (mr, nr), grid, (mc, nc, kc) = blocks
    weights, budgets = problem.members[0], Budgets(*target.budgets)
    format, n = weights.encoding, sum(round_up(each.n, nr) for each in problem.members)
    rows, columns, depth = ceildiv(m, grid.m), share(n, grid.n, nr), ceildiv(problem.k, grid.k)
    row_blocks, depth_blocks, panels = ceildiv(rows, mc), ceildiv(depth, kc), columns // nr
    row_tiles = row_blocks * ceildiv(ceildiv(rows, row_blocks), mr)
    tile = ceildiv(rows, row_tiles), nr

    if instruction.on_tiles:
        step: float = instruction.sums_for(tile) * costs.TILE_MULTIPLY
    else:
        each = instruction.in_a_step(format, weights.block) / instruction.rows
        step = costs.step_slots(instruction, tile, target.has_slow_loads) * each
        step += costs.quantized_slots(instruction, format, target.decode_cost, weights.block, tile)
    ends = depth_blocks * (costs.ROUND_A_TILE + 2 * tile[0] * nr // instruction.lanes)
    arithmetic = row_tiles * panels * (step * depth / (instruction.group * instruction.depth) + ends)

    lhs_bytes, panel_bytes = (
        min(mc, rows) * min(kc, depth) * lhs_bits(problem, instruction) / 8,
        kc * nr * format.bits / 8,
    )
    is_resident = lhs_bytes + panel_bytes <= budgets.rows + budgets.weights
    passes = ceildiv(columns, nc) if is_resident and depth_blocks > 1 else 1 if is_resident else panels
    traffic = row_blocks * depth_blocks * passes * lhs_bytes / costs.FROM_L3
    sums_fit = 4 * min(mc, rows) * min(nc, columns) <= budgets.rows
    traffic += (
        8
        * rows
        * columns
        * ((depth_blocks - 1) / (costs.FROM_L2 if sums_fit else costs.FROM_L3) + (grid.k > 1) / costs.FROM_L3)
    )
    streaming = row_blocks * columns * depth * format.bits / 8 / costs.FROM_MEMORY

    turns = ceildiv(problem.products * grid.threads, target.threads)
    one_task = max(arithmetic, streaming) + costs.UNHIDDEN * min(arithmetic, streaming) + traffic
    return turns * one_task + costs.HAND_OFF * ((problem.products * grid.threads > 1) + (grid.k > 1))
