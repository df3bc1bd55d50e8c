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
down to the register tile. Rows are divided evenly, so Mc is an upper bound.
"""

from dataclasses import dataclass

from .support import blocking
from .support.annotations import target_of
from .support.base import Pass, option, remark
from .support.blocking import Budgets, CacheBlocks
from .support.gemm import DECODE, Gemm, formats_of
from .support.index import Index, Span, blocks, loop
from .support.mlir import ancestors, before, erase_dead_ops, ir, refuse, scf
from .support.structured import extract


@dataclass(frozen=True)
class TileCache(Pass):
    """Block M, N and K so that operands are reused from the caches."""

    needs_target = True

    mc: int | None = option("rows of a cache block")
    nc: int | None = option("columns of a cache block, rounded up to whole register tiles")
    kc: int | None = option("depth of a cache block, rounded up to whole groups of K")

    def run(self, module: ir.Module) -> None:
        budgets = Budgets(*target_of(module).budgets)
        for gemm in Gemm.all_in(module):
            with before(gemm.last):
                _tile(gemm, self._choose(gemm, budgets))
        erase_dead_ops(module)

    def _choose(self, gemm: Gemm, budgets: Budgets) -> CacheBlocks:
        _, n, k = (extent.upper_bound for extent in gemm.extents())
        if n is None or k is None:
            raise refuse(gemm.contraction, "has a dynamic N or K; both must be static")
        lhs_bits, rhs_bits = (format.bits for format in formats_of(gemm.contraction))
        _, nr, group = gemm.granules
        on_tiles = bool(gemm.plan and gemm.plan.instruction.on_tiles)
        rule = blocking.cache_blocks(k, gemm.granules, lhs_bits, rhs_bits, budgets, bool(gemm.rhs_decode), on_tiles)
        chosen = CacheBlocks(
            mc=self.mc or rule.mc,
            nc=blocking.round_up(min(self.nc or rule.nc, n), nr),
            kc=blocking.round_up(min(self.kc or rule.kc, k), group),
            reason="as asked" if self.settings() else rule.reason,
        )
        remark(gemm.id, "caches", f"{chosen.mc}x{chosen.nc}x{chosen.kc} (Mc x Nc x Kc): {chosen.reason}")
        return chosen


def _tile(gemm: Gemm, block: CacheBlocks) -> None:
    m, n, k = gemm.extents()
    count = m.ceildiv(block.mc)
    height = m.ceildiv(count.max(1)).round_up(gemm.granules[0]).min(block.mc)
    with loop(0, count, carried=gemm.destinations) as row_loop:
        # Threads that share rows start at different ones, so that one's misses are the others' hits.
        turn = (row_loop.index + _thread_of(gemm)) % count
        rows = Span(turn * height, height).within(m)
        lhs = gemm.lhs(rows, Span.whole(k))
        if gemm.lhs_decode:
            del lhs.owner.attributes[DECODE]  # it stays here, where every column reuses it
        with blocks(n, block.nc, row_loop.carried) as (columns, column_loop):
            with blocks(k, block.kc, [gemm.start(rows, columns, column_loop.carried)]) as (depth, depth_loop):
                part, [sums] = extract(lhs, [Span.whole(rows.size), depth]), depth_loop.carried
                depth_loop.carried = [gemm.accumulate([rows, columns, depth], part, gemm.rhs(columns, depth), sums)]
            column_loop.carried = gemm.store(depth_loop.carried[0], rows, columns, column_loop.carried)
        row_loop.carried = column_loop.carried
    gemm.replace_with(row_loop.carried)


def _thread_of(gemm: Gemm) -> Index:
    parallel = next((op for op in ancestors(gemm.contraction) if isinstance(op, scf.ForallOp)), None)
    return Index(parallel.induction_variables[0] if parallel else 0)
