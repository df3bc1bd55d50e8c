"""The legal candidates for a problem, each list ranked by the model."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..machine.options import Blocking
from ..passes.core.integers import ceildiv, round_up
from ..passes.core.limits import MAX_DIMENSION
from ..passes.machine import blocking
from ..passes.machine.blocking import Budgets, Grid, share
from ..passes.machine.choices import Choice, Schedule
from ..passes.machine.formats import FORMATS
from ..passes.machine.instruction import Instruction, Tile
from ..passes.machine.instructions import INSTRUCTIONS
from ..passes.machine.target import Target
from .model import Candidate, estimate, lhs_bits
from .problem import FEW_ROWS, MemberWeights, Problem, RowRange, Tunable

_HOPELESS = 1.6  # times the estimate of what it would replace
_MOST_VECTORS = 6  # in the width of a tile
_MOST_ROWS = 16
_DISTANCES = 16 << 10, 2 << 10  # to prefetch at, on either side of the rules'
_MC, _NC, _KC = (48, 96, 192, 384, 768), (256, 1024), (128, 256, 512, 1024, 2048)


def is_legal(problem: Problem, target: Target, schedule: Schedule) -> bool:
    if schedule.instruction not in (None, *target.instructions) or bool(schedule.instruction) != bool(schedule.tile):
        return False
    choices = [choice for _, choice in schedule.classes]
    if any(choice.threads and choice.threads.threads > target.threads for choice in choices):
        return False
    for weights in problem.members:
        instruction, (rows, columns) = _kernel(weights, schedule)
        is_aligned = not weights.block or weights.block % instruction.group == problem.k % instruction.group == 0
        if not is_aligned or not instruction.takes(FORMATS[problem.activations], weights.encoding):
            return False
        heights = rows, *(choice.mr for choice in choices if choice.mr)
        if not all(instruction.can_run((height, columns), weights.encoding) for height in heights):
            return False
    return True


def with_choice(problem: Tunable, schedule: Schedule, rows: RowRange, choice: Choice) -> Schedule:
    """Neighbours that agree are one class."""
    choices = [(each.least, choice if each == rows else schedule.choice_at(each.least)) for each in problem.classes]
    pairs = itertools.pairwise([(0, Choice()), *choices])
    return replace(schedule, classes=tuple(this for before, this in pairs if this[1] != before[1]))


def describe(problem: Tunable, schedule: Schedule) -> str:
    parts = [spell(replace(schedule, classes=()))] if schedule.instruction else []
    parts += [
        f"{each}, {spell(Schedule(), choice)}"
        for each in problem.classes
        if (choice := schedule.choice_at(each.least)) != Choice()
    ]
    return "; ".join(parts) or "the default"


def spell(kernel: Schedule, choice: Choice = Choice()) -> str:  # noqa: B008  (it is frozen)
    tile, cache = ("x".join(map(str, sizes or ())) for sizes in (kernel.tile, choice.cache))
    parts = {
        f"{kernel.instruction} in {tile}": kernel.instruction,
        f"{choice.mr}-row tiles": choice.mr,
        f"threads {choice.threads}": choice.threads,
        f"cache {cache}": choice.cache,
        f"up to {choice.streams} stream{'s' * (choice.streams != 1)}": choice.streams,
        f"{choice.run_ahead} bytes prefetched": choice.run_ahead,
        f"{choice.instance}": choice.instance,
    }
    return ", ".join(text for text, is_set in parts.items() if is_set)


def _kernel(weights: MemberWeights, schedule: Schedule) -> tuple[Instruction, Tile]:
    return INSTRUCTIONS[schedule.instruction or weights.instruction], schedule.tile or weights.tile


class Candidates:
    """Each differs from the best so far in one respect. A level that `forced` names is left as it is."""

    def __init__(self, problem: Problem, target: Target, forced: Blocking) -> None:
        self.problem, self.target, self.forced = problem, target, forced
        self.n, self.most_slices = sum(each.n for each in problem.members), forced.max_k_slices or 16

    def kernels(self) -> list[Schedule]:
        """Instructions and register tiles. They fix the packed layout, so they are ranked over every class."""

        def cost(kernel: Schedule) -> float:
            samples = [rows.samples[0] for rows in self.problem.classes]
            return math.prod(self._estimate(kernel, Choice(), m) for m in samples) ** (1 / len(samples))

        weights, most = self.problem.members[0], _HOPELESS * cost(Schedule())
        listed = (
            Schedule(name, tile)
            for name in (() if self.forced.register else self.target.instructions)
            for tile in self._tiles(INSTRUCTIONS[name], weights)
            if any((name, tile) != (each.instruction, each.tile) for each in self.problem.members)
        )
        legal = (each for each in dict.fromkeys(listed) if is_legal(self.problem, self.target, each))
        return sorted((each for each in legal if cost(each) <= most), key=cost)

    def _tiles(self, instruction: Instruction, weights: MemberWeights) -> Iterator[Tile]:
        """The tallest of each width."""
        format, is_blocked, unit = weights.encoding, bool(weights.block), instruction.rows
        rows = round_up(min(self.problem.m or MAX_DIMENSION, 2 * unit if instruction.on_tiles else _MOST_ROWS), unit)
        for vectors in range(1, min(_MOST_VECTORS, ceildiv(weights.n, instruction.lanes)) + 1):
            for height, totals in itertools.product((rows, min(rows, round_up(8, unit))), {False, is_blocked}):
                yield instruction.tallest((height, vectors * instruction.lanes), format, is_blocked, totals)

    def for_class(self, best: Schedule, rows: RowRange) -> list[list[Choice]]:
        """Thread grids, cache blocks, heights of the tile and, for rows that wait for memory, ways to fetch."""
        current, m = best.choice_at(rows.least), rows.samples[0]
        blocks = self._blocks(best, current, m)

        def ranked(choices: Iterable[Choice]) -> list[Choice]:
            # Of those that come to the same at every M that is timed, one will do.
            distinct = {self._effect(best, each, rows): each for each in choices}
            for known in current, Choice():
                distinct.pop(self._effect(best, known, rows), None)
            costs = {each: self._estimate(best, each, m) for each in distinct.values()}
            hopeful = (each for each, cost in costs.items() if cost <= _HOPELESS * self._estimate(best, current, m))
            legal = (
                each for each in hopeful if is_legal(self.problem, self.target, replace(best, classes=((1, each),)))
            )
            return sorted(legal, key=costs.__getitem__)

        unit = blocks.instruction.rows
        heights = () if self.forced.register else range(unit, blocks.tile[0], unit)
        return [
            ranked(replace(current, threads=grid) for grid in self._grids(blocks, rows)),
            ranked(replace(current, cache=cache) for cache in self._caches(blocks)),
            ranked(replace(current, mr=mr) for mr in heights),
            [each for each in self._ways_to_fetch(current, blocks, rows) if each != current],
        ]

    def _ways_to_fetch(self, current: Choice, blocks: Candidate, rows: RowRange) -> Iterator[Choice]:
        """Counts of streams, and distances to prefetch at. No model tells which suit a core and its memory."""
        if rows.least > FEW_ROWS or not self.problem.has_constant_weights:
            return
        (mr, nr), weights = blocks.tile, self.problem.members[0]
        size = self.problem.k * nr * weights.encoding.bits // 8
        height = rows.least if rows.least < mr else blocking.STREAMING_ROWS  # several tiles take two streams at most
        is_blocked, sizes = bool(weights.block), (weights.n, self.problem.k, nr)

        def count(most: int) -> int:
            runs = blocking.runs_of_panels(blocks.instruction, weights.encoding, is_blocked, *sizes, most)
            if runs > 1 and rows.least <= blocking.rows_in_runs(blocks.instruction, weights.encoding):
                return runs
            return blocking.streams(blocks.instruction, height, is_blocked, size, most)

        counts = {most: count(most) for most in (4, 2, 1)}
        others = (most for most, count in counts.items() if count == most != counts[self.target.most_streams])
        yield from (replace(current, streams=most, run_ahead=None) for most in others)
        yield from (replace(current, streams=None, run_ahead=distance) for distance in _DISTANCES)

    def _grids(self, blocks: Candidate, rows: RowRange) -> Iterator[Grid]:
        slices = min(self.most_slices, self.problem.k // blocking.MIN_K_SLICE)
        for deep in () if self.forced.threads else range(1, min(max(slices, 1), self.target.threads) + 1):
            flat = blocking.grids_to_weigh(self.target.threads // deep, rows.least, ceildiv(self.n, blocks.tile[1]))
            yield from (grid._replace(k=deep) for grid in flat)

    def _caches(self, blocks: Candidate) -> Iterator[tuple[int, int, int]]:
        (mr, nr), depth = blocks.tile, ceildiv(self.problem.k, blocks.grid.k)
        for mc, kc in () if self.forced.cache else itertools.product((*_MC, blocks.cache[0]), (*_KC, depth)):
            kc = share(depth, ceildiv(depth, kc), 64) if kc < depth else self.problem.k
            for nc in (nr,) if kc >= depth else (nr, *_NC):
                yield round_up(mc, mr), round_up(nc, nr), kc

    def _blocks(self, kernel: Schedule, choice: Choice, m: int) -> Candidate:
        """With what the rules would fill in."""
        problem, weights, threads = self.problem, self.problem.members[0], self.target.threads
        instruction, (mr, nr) = _kernel(weights, kernel)
        tile, each_product = (choice.mr or mr, nr), threads // math.gcd(problem.products, threads)
        grid = choice.threads or blocking.thread_grid(m, self.n, problem.k, tile, each_product, self.most_slices)
        granules, bits = (*tile, weights.block or instruction.group), weights.encoding.bits
        rule = blocking.cache_blocks(
            ceildiv(problem.k, grid.k),
            granules,
            lhs_bits(problem, instruction),
            bits,
            Budgets(*self.target.budgets),
            bool(weights.given_as),
        )
        return Candidate(instruction, tile, grid, choice.cache or rule[:3])

    def _estimate(self, kernel: Schedule, choice: Choice, m: int) -> float:
        return estimate(self.problem, self.target, m, self._blocks(kernel, choice, m))

    def _effect(self, kernel: Schedule, choice: Choice, rows: RowRange) -> tuple[object, ...]:
        def effect(m: int) -> object:
            _, (mr, nr), grid, (mc, nc, kc) = self._blocks(kernel, choice, m)
            height, depth_blocks = ceildiv(m, grid.m), ceildiv(ceildiv(self.problem.k, grid.k), kc)
            width = min(nc, share(self.n, grid.n, nr)) if depth_blocks > 1 else None
            return grid, ceildiv(height, mc), ceildiv(min(height, mc), mr), depth_blocks, width

        return tuple(map(effect, rows.samples))
