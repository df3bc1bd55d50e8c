"""Blocks each thread's work for the caches.

    %y = gemm(%x, %w)

    scf.for rows, by Mc {
      %a = decode(%x[rows])
      scf.for columns, by Nc {
        %sums = scf.for depth, by Kc { contraction(%a[depth], %w[columns, depth]) }
        %y[rows, columns] = epilogue(%sums)
      }
    }

With K whole there is no innermost loop, and the epilogue stays with its contraction all the way
down to the register tile; a dynamic K gets a nest of each kind. Rows are divided evenly, so Mc is an
upper bound. The GEMMs of a group share the loop over rows, and a chain the loop over columns too.

Rows that make a single register tile reuse no weights. They take all of K as one block, and so read
the weights in the order in which they lie.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ..core.integers import round_up
from ..dialect.gemm import Gemm, K, M, formats_of
from ..dialect.groups import Group, Homes
from ..ir.annotations import choice_of, target_of
from ..ir.base import Pass, option, remark
from ..ir.index import Index, Span, blocks, loop, select
from ..ir.mlir import ancestors, before, erase_dead_ops, ir, scf
from ..ir.structured import DECODE, extract
from ..machine import blocking
from ..machine.blocking import Budgets, CacheBlocks
from .tasks import inserted


class _Blocks(NamedTuple):
    mc: int
    nc: int
    kc: int
    whole_k_rows: int  # up to this many rows take all of K at once


Chosen = dict[int | None, _Blocks]  # by the number of each GEMM


@dataclass(frozen=True)
class TileCache(Pass):
    """Block M, N and K so that operands are reused from the caches."""

    needs_target = True

    mc: int | None = option("rows of a cache block")
    nc: int | None = option("columns of a cache block, rounded up to whole register tiles")
    kc: int | None = option("depth of a cache block, rounded up to whole groups of K")

    def run(self, module: ir.Module) -> None:
        budgets = Budgets(*target_of(module).budgets)
        for group in Group.all_in(module):
            with before(group.last):
                chosen = {gemm.id: self._choose(gemm, budgets) for gemm in group.members}
                is_bounded = group.leader.extents()[K].upper_bound is not None
                cases = [group] if is_bounded else group.branch(K, chosen[group.leader.id].kc)
            for case in cases:
                with before(case.last):
                    _tile(case, chosen)
        erase_dead_ops(module)

    def _choose(self, gemm: Gemm, budgets: Budgets) -> _Blocks:
        gemm.require_rows()
        m, n, k = (extent.upper_bound for extent in gemm.extents())
        lhs_bits, rhs_bits = (format.bits for format in formats_of(gemm.contraction))
        mr, nr, group = gemm.granules
        on_tiles = bool(gemm.plan and gemm.plan.instruction.on_tiles)
        repacks = bool(gemm.rhs_decode)
        rule = blocking.cache_blocks(k, gemm.granules, lhs_bits, rhs_bits, budgets, repacks, on_tiles, n)
        if tuned := choice_of(gemm.contraction).cache:
            rule = CacheBlocks(*tuned, reason="as tuned")
        few = 0 if self.kc or tuned or gemm.rhs_decode or on_tiles or not k or k <= rule.kc else mr
        if k and m and m <= few:
            rule, few = CacheBlocks(rule.mc, nr, k, "so few rows reuse no weights"), 0
        nc, kc = self.nc or rule.nc, self.kc or rule.kc
        chosen = _Blocks(
            mc=self.mc or rule.mc,
            nc=round_up(min(nc, n or nc), nr),
            kc=round_up(min(kc, k or kc), group),
            whole_k_rows=few,
        )
        reason = ("as asked" if self.settings() else rule.reason) + f"; up to {few} rows take K whole" * bool(few)
        remark(gemm.id, "caches", f"{chosen.mc}x{chosen.nc}x{chosen.kc} (Mc x Nc x Kc): {reason}")
        return chosen


def _tile(group: Group, chosen: Chosen) -> None:
    m, _, k = group.leader.extents()
    mc = min(block.mc for block in chosen.values())
    count = m.ceildiv(mc)
    height = m.ceildiv(count.max(1)).round_up(group.leader.granules[0]).min(mc)
    with loop(0, count, carried=group.destinations) as row_loop:
        # Threads that share rows start at different ones, so that one's misses are the others' hits.
        turn = (row_loop.index + _thread_of(group.leader)) % count
        rows = Span(turn * height, height).within(m)
        lhs = group.activations(rows, Span.whole(k))
        for decoded in {block for gemm, block in lhs.items() if gemm.lhs_decode}:
            del decoded.owner.attributes[DECODE]  # it stays here, where every column reuses it
        results = []
        for chain, outputs in group.with_chains(row_loop.carried):
            nc = min(chosen[gemm.id].nc for gemm in chain.members)
            with blocks(chain.width, nc, outputs) as (columns, column_loop):
                parts = chain.compute(rows, columns, column_loop.carried, partial(_sum, lhs, rows, k, chosen))
                column_loop.carried = inserted(parts, column_loop.carried)
            results += column_loop.carried
        row_loop.carried = results
    group.replace_with(row_loop.carried)


def _sum(
    lhs: dict[Gemm, ir.Value], rows: Span, k: Index, chosen: Chosen, gemm: Gemm, columns: Span, homes: Homes
) -> ir.Value:
    _, _, kc, few = chosen[gemm.id]
    deepest = round_up(k.upper_bound or kc, kc)
    step = select(rows.size.at_most(few), deepest, kc) if few and gemm.shape[M] is None else Index(kc)
    with blocks(k, step, [gemm.start(rows, columns, homes)]) as (depth, depth_loop):
        part, [sums] = extract(lhs[gemm], [Span.whole(rows.size), depth]), depth_loop.carried
        depth_loop.carried = [gemm.accumulate([rows, columns, depth], part, gemm.rhs(columns, depth), sums)]
    return depth_loop.carried[0]


def _thread_of(gemm: Gemm) -> Index:
    parallel = next((op for op in ancestors(gemm.contraction) if isinstance(op, scf.ForallOp)), None)
    return Index(parallel.induction_variables[0] if parallel else 0)
