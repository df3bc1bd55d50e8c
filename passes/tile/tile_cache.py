"""Blocks each thread's work for the caches.

    gemmc.gemm(%x, %w) outs(%y)

    scf.for rows, by Mc {
      %a = the staged copy of %x[rows]
      scf.for columns, by Nc {
        scf.for depth, by Kc { gemmc.gemm(%a[depth], %w[columns, depth]) outs(%sums) {accumulates} }
        linalg.generic ins(%sums) outs(%y[rows, columns])         the epilogue
      }
    }

With K whole there is no innermost loop, and the epilogue stays with its GEMM all the way
down to the register tile; a dynamic K gets a nest of each kind. Rows are divided evenly, so Mc is an
upper bound. The GEMMs of a group share the loop over rows, and a chain the loop over columns too.

Rows that make a single register tile reuse no weights. They take all of K as one block, and so read
the weights in the order in which they lie. So do a few dozen rows, in small blocks, which the first tile leaves
in a cache for the others.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.integers import round_up
from ..dialect.base import K, N
from ..dialect.gemm import Gemm
from ..dialect.groups import Group, parts_of
from ..dialect.lazy_rows import erase_unused
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, option, remark
from ..ir.index import Index, Span, blocks, is_one_block, loop, select
from ..ir.mlir import before, ir
from ..ir.structured import scratch, zeros
from ..machine import blocking
from ..machine.blocking import Budgets, CacheBlocks
from .staging import stage_activations


class _Chosen(NamedTuple):
    mc: int
    nc: int
    kc: int
    whole_k_rows: int  # up to this many rows take all of K at once
    low_kc: int | None  # for a few more rows
    resident: bool


class TileCache(Pass, needs_target=True):
    """Block M, N and K so that operands are reused from the caches."""

    mc: int | None = option("rows of a cache block", least=1)
    nc: int | None = option("columns of a cache block, rounded up to whole register tiles", least=1)
    kc: int | None = option("depth of a cache block, rounded up to whole groups of K", least=1)

    def run(self, module: ir.Module) -> None:
        budgets = Budgets(*target_of(module).budgets)
        for group in Group.all_in(module):
            with before(group.last):
                chosen = {gemm.id: self._choose(gemm, budgets) for gemm in group.members}
                is_bounded = group.leader.extents[K].upper_bound is not None
                cases = [group] if is_bounded else group.branch(K, chosen[group.leader.id].kc)
            for case in cases:
                with before(case.last):
                    _tile(case, chosen)
        erase_dead_ops(module)
        erase_unused(module)

    def _choose(self, gemm: Gemm, budgets: Budgets) -> _Chosen:
        m, n, k = (extent.upper_bound for extent in gemm.extents)
        bits = (gemm.staged or gemm.activations).bits, (gemm.panels or gemm.encoding).bits
        (mr, nr, group), instruction = gemm.granules, gemm.require_plan().instruction
        small = blocking.budget_of_few_rows(budgets, instruction)
        rule = blocking.cache_blocks(k, gemm.granules, *bits, budgets, gemm.stages_weights, n)
        if tuned := gemm.choice and gemm.choice.cache:
            rule = CacheBlocks(*tuned, reason="as tuned")
        few = 0 if self.kc or tuned or gemm.stages_weights or not k or k <= rule.kc else mr
        low_kc = min(blocking.depth_in(small, nr, bits[1], group), rule.kc) if few and not self.nc else None
        if k and m and m <= few:
            rule, few, low_kc = CacheBlocks(rule.mc, nr, k, "so few rows reuse no weights"), 0, None
        elif low_kc and m and m <= blocking.FEW_DOZEN_ROWS:
            rule = CacheBlocks(rule.mc, nr, low_kc, "so few rows overlap better with memory in small blocks")
            low_kc = None
        nc, kc = self.nc or rule.nc, self.kc or rule.kc
        chosen = _Chosen(
            self.mc or rule.mc,
            round_up(min(nc, n or nc), nr),
            round_up(min(kc, k or kc), group),
            few,
            low_kc,
            rule.resident,
        )
        reason = ("as asked" if self.settings() else rule.reason) + f"; up to {few} rows take K whole" * bool(few)
        reason += f", and up to {blocking.FEW_DOZEN_ROWS} take {low_kc} of it" * bool(low_kc)
        remark(gemm.id, "caches", f"{chosen.mc}x{chosen.nc}x{chosen.kc} (Mc x Nc x Kc): {reason}")
        return chosen


def _tile(group: Group, chosen: dict[int, _Chosen]) -> None:
    m, _, k = group.leader.extents
    mc = min(block.mc for block in chosen.values())
    count = m.ceildiv(mc)
    height = m.ceildiv(count.max(1)).round_up(group.leader.granules[0]).min(mc)
    with loop(0, count) as row_loop:
        # Threads that share rows start at different ones, so that one's misses are the others' hits.
        rows = Span((row_loop.index + group.leader.place.thread) % count * height, height).within(m)
        copies: dict[Any, ir.Value] = {}
        on_rows = group.parts(rows, [Span.whole(chain[0].extents[N]) for chain in group.chains], Span.whole(k))
        for chain in Group([stage_activations(gemm, copies) for gemm in on_rows]).chains:
            width = Index(min(chosen[gemm.id].nc for gemm in chain))
            if m.static is None and all(chosen[gemm.id].low_kc for gemm in chain):
                panels = math.lcm(*(gemm.granules[1] for gemm in chain))
                width = select(rows.size.at_most(blocking.FEW_DOZEN_ROWS), panels, width)
            with blocks(chain[0].extents[N], width) as columns:
                for gemm in parts_of(chain, Span.whole(rows.size), columns, Span.whole(k), {}):
                    _over_depth(gemm, chosen[gemm.id], has_dynamic_rows=m.static is None)
    group.erase()


def _over_depth(gemm: Gemm, chosen: _Chosen, has_dynamic_rows: bool) -> None:
    (m, n, k), (_, _, kc, few, low_kc, resident), step = gemm.extents, chosen, Index(chosen.kc)
    if few and has_dynamic_rows:
        step = select(m.at_most(blocking.FEW_DOZEN_ROWS), low_kc or kc, kc)
        step = select(m.at_most(few), round_up(k.upper_bound or kc, kc), step)
    if is_one_block(k, step):
        replace(gemm, resident=resident).emit()
        return
    sums = scratch([m, n], gemm.total) if gemm.epilogue else gemm.outputs[0]
    if not gemm.accumulates:
        zeros(sums)
    with blocks(k, step) as depth:
        gemm.only_sums(sums, accumulates=True).part(Span.whole(m), Span.whole(n), depth).emit()
    if gemm.epilogue:
        gemm.finish(sums)
