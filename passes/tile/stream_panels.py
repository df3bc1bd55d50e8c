"""Has one or two rows read several runs of panels in turn, since one stream gets only a part of memory's bandwidth.

    gemmc.gemm(%x, %packed) outs(%y)

    scf.if (rows <= 2) {
      scf.for %first, over the panels of the first run {
        scf.for %depth, by about 1 KiB of a panel {
          scf.for %panel, from %first, by the length of a run {
            gemmc.micro_kernel(%x[%depth], %packed[%panel, %depth], %sums[%panel]) {accumulates, in_turn}
          }
        }
      }
      linalg.generic ins(%sums) outs(%y)         the epilogue
    } else {
      gemmc.gemm(%x, %packed) outs(%y)
    }

Panels are contiguous, so each run is one long stream, however short K is. The hardware needs that long to get ahead.
A core that is best off with one stream has one run, with K whole, and only for GEMMs that would otherwise alternate.
Where the decoding would take longer than the reading, `denormal_rows.py` may restate the GEMM first.
"""

from dataclasses import replace
from typing import Any

from ..dialect.base import N
from ..dialect.gemm import Gemm
from ..dialect.groups import Group, parts_of
from ..dialect.lazy_rows import erase_unused
from ..dialect.micro_kernel import MicroKernel
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, option, remark
from ..ir.buffers import INTO_L1, LINE_BYTES
from ..ir.index import Index, Span, blocks, dims, loop, values
from ..ir.mlir import before, ir, memref
from ..ir.scalars import bytes_of, element_of
from ..ir.structured import blocks_in, scratch, zeros
from ..machine import blocking
from ..machine.choices import Choice
from ..machine.target import Target
from .denormal_rows import block_of_denormals, on_denormals
from .staging import stage_activations


class StreamPanels(Pass, needs_target=True):
    """Multiply one or two rows by several runs of panels at once, where they wait for memory."""

    runs: int | None = option("how many, whatever the size of the weights; 1 leaves every GEMM as it is", 8, least=1)

    def run(self, module: ir.Module) -> None:
        has_changed, target = False, target_of(module)
        for group in (group for group in Group.all_in(module) if all(map(_could, group.members))):
            runs = self.runs or max(_runs(gemm, target) for gemm in group.members)
            if runs < (1 if _alternates(group) and not self.runs else 2):
                continue
            with before(group.last):
                few, _ = group.split_rows(min(_rows(gemm, target) for gemm in group.members))
            if few:
                with before(few.last):
                    _stream(few, runs, target)
                few.erase()
                has_changed = True
        if has_changed:
            erase_dead_ops(module)
            erase_unused(module)


def _could(gemm: Gemm) -> bool:
    is_plain = gemm.epilogue and not (gemm.windows or gemm.is_batched or gemm.chooses or gemm.stages_weights)
    return bool(is_plain and gemm.require_plan().instruction.decodes_in_registers)


def _alternates(group: Group) -> bool:
    """Whether GEMMs such as gate and up would take turns by the panel, each breaking off its codes and its scales."""
    return any(len(chain) > 1 and chain[0].block for chain in group.chains)


def _runs(gemm: Gemm, target: Target) -> int:
    (_, n, k), choice, plan = gemm.extents, gemm.choice or Choice(), gemm.require_plan()
    if choice.cache or choice.run_ahead:
        return 0
    sizes = n.upper_bound or 0, k.upper_bound or 0, plan.tile[1]
    is_blocked, most = bool(gemm.block), choice.streams or target.most_streams
    return blocking.runs_of_panels(plan.instruction, gemm.encoding, is_blocked, *sizes, most)


def _rows(gemm: Gemm, target: Target) -> int:
    plan, as_denormals = gemm.require_plan(), bool(block_of_denormals(gemm, target))
    return min(blocking.rows_in_runs(plan.instruction, gemm.encoding, as_denormals), plan.tile[0])


def _stream(group: Group, runs: int, target: Target) -> None:
    m, _, k = group.leader.extents
    rows, depth, copies = Span.whole(1 if m.upper_bound == 1 else m), Span.whole(k), dict[Any, ir.Value]()
    who = "one row reads" if m.upper_bound == 1 else f"up to {m.upper_bound} rows read"
    what = f"{runs} runs of panels in turn" if runs > 1 else "one long run of panels"
    with loop(0, m.min(1)):  # since there may be none
        on_rows = group.parts(rows, [Span.whole(chain[0].extents[N]) for chain in group.chains], depth)
        staged = [stage_activations(gemm, copies) for gemm in on_rows]
        lengths = {gemm.id: block_of_denormals(gemm, target) for gemm in staged}
        ready = [on_denormals(gemm, block, copies) if (block := lengths[gemm.id]) else gemm for gemm in staged]
        for chain in Group(ready).chains:
            with blocks(chain[0].extents[N], blocking.columns_in_runs(runs, chain[0].granules[N])) as columns:
                for gemm in parts_of(chain, rows, columns, depth, {}):
                    remark(gemm.id, "caches", f"{who} {what}")
                    if lengths[gemm.id]:
                        remark(gemm.id, "decoding", f"{who} the codes as denormals")
                    if runs > 1 or lengths[gemm.id]:
                        _in_turns(gemm, runs, bool(lengths[gemm.id]))
                    else:
                        _in_one_run(gemm)


def _in_one_run(gemm: Gemm) -> None:
    (m, n, k), (_, nr, _) = gemm.extents, gemm.granules
    sums = scratch([m, n], gemm.total)
    with loop(0, n, nr) as panel:
        MicroKernel.of(gemm.only_sums(sums).part(Span.whole(m), Span(panel.index, Index(nr)), Span.whole(k))).emit()
    gemm.finish(sums)


def _in_turns(gemm: Gemm, runs: int, denormals: bool) -> None:
    (m, n, k), (_, nr, granule) = gemm.extents, gemm.granules
    sums, length = zeros(scratch([m, n], gemm.total)), (n // nr).ceildiv(runs) * nr
    turn = blocking.depth_in(blocking.TURN, nr, gemm.encoding.bits, granule)
    with loop(0, length, nr) as first, blocks(k, turn) as depth, loop(first.index, n, length) as panel:
        part = gemm.only_sums(sums, accumulates=True).part(Span.whole(m), Span(panel.index, Index(nr)), depth)
        for parameter in (value for value, map in part.parameters if N in dict(blocks_in(map))):
            _fetch_ahead(parameter)
        kernel = MicroKernel.of(part)
        replace(kernel, run_ahead=blocking.run_ahead_of_runs(runs), in_turn=True, denormals=denormals).emit()
    gemm.finish(sums)


def _fetch_ahead(parameter: ir.Value) -> None:
    """Prefetches as much as a turn takes of a packed parameter, from a few turns on."""
    size = bytes_of(element_of(parameter))
    length = Index.product(each.at_its_bound() for each in dims(parameter)).static or 0
    for start in range(0, length, LINE_BYTES // size):
        place = values([0, 0, 0, start + blocking.PARAMETERS_AHEAD_OF_RUNS // size])
        memref.prefetch(parameter, place, False, INTO_L1, True)
