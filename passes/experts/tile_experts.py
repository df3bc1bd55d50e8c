"""Turns a group of GEMMs whose rows choose their weights into plain GEMMs, one for each batch of an expert's rows.

    gemmc.gemm(%x, %stack, %choices) outs(%y)

    sort the rows by expert, into batches
    scf.forall (a slice of columns, a batch) {
      %rows = the batch's rows of %x
      gemmc.gemm(%rows, %stack[expert, columns]) outs(%results)
      copy each row of %results to its place in %y
    }

An expert that no row chose is never read. Each thread starts with the same columns of every batch, so its share is
even however uneven the experts' loads are. If the results for a row are added, one task takes all the batches of its
columns, in the experts' order. So no two threads add to one element, and a sum does not depend on the other rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..core.integers import ceildiv
from ..dialect.base import K, M, N, Operand
from ..dialect.gemm import Gemm, Place
from ..dialect.groups import Group
from ..dialect.ops import Loops
from ..ir.annotations import target_of
from ..ir.base import Pass, erase_dead_ops, remark
from ..ir.buffers import subview
from ..ir.index import Index, Span, dim, loop, values
from ..ir.mlir import before, ir, memref
from ..ir.scalars import add, element_of
from ..ir.structured import copy, generic, indices_at, inner_axes, scratch, zeros
from ..machine import blocking
from ..machine.instruction import ROW_PADDING
from ..tile.tasks import tasks
from .routing import Batch, Routing


class TileExperts(Pass, needs_target=True):
    """Sort rows by the expert that they chose, and divide the experts' products between threads."""

    def run(self, module: ir.Module) -> None:
        for group in (group for group in Group.all_in(module) if group.leader.choices is not None):
            with before(group.last):
                _tile(group, target_of(module).threads)
            group.erase()
        erase_dead_ops(module)


def _tile(group: Group, most_threads: int) -> None:
    leader, widths = group.leader, [(chain[0].shape[N] or 0, chain[0].granules[N]) for chain in group.chains]
    assert leader.choices is not None
    routing = Routing(
        leader.choices, leader.extents[M], leader.rhs.type.shape[0], blocking.rows_of_an_expert(leader.granules[M])
    )
    slices = blocking.slices_of_an_expert(max(n // nr for n, nr in widths), most_threads)
    work = (
        routing.rows * blocking.STREAMING_ROWS * leader.extents[K] * sum(gemm.shape[N] or 0 for gemm in group.members)
    )
    count = Index(slices) * (1 if leader.adds else routing.count)
    threads = (work // blocking.THREAD_GRAIN).min(most_threads).min(count).max(1) if most_threads > 1 else Index(1)
    remark(leader.id, "threads", f"rows are sorted by expert, and each expert's columns are cut into {slices}")

    def columns_at(position: Index) -> list[Span]:
        starts = (position * (n // nr) // slices * nr for n, nr in widths)
        stops = ((position + 1) * (n // nr) // slices * nr for n, nr in widths)
        most = (ceildiv(n // nr, slices) * nr for n, nr in widths)
        return [Span(start, (stop - start).min(width)) for start, stop, width in zip(starts, stops, most, strict=True)]

    with tasks(count, threads) as task:
        if not leader.adds:
            batches = routing.count.max(1)
            _multiply(group, routing, routing.batch(task.number % batches), columns_at(task.number // batches))
            return
        columns = columns_at(task.number)
        zeros(subview(leader.outputs[0], [None, leader.real(columns[0])]))
        with loop(0, routing.count) as each:
            _multiply(group, routing, routing.batch(each.index), columns)


def _multiply(group: Group, routing: Routing, batch: Batch, columns: Sequence[Span]) -> None:
    gathered: dict[ir.Value, ir.Value] = {}
    for gemm in group.members:
        by_rows = (value for value, map in gemm.parameters if M in inner_axes(map, 3))
        for source in (each for each in (gemm.lhs, *by_rows) if each not in gathered):
            gathered[source] = _gather(source, routing, batch.places, is_padded=source == gemm.lhs)
    cuts = [(gemm, own) for chain, own in zip(group.chains, columns, strict=True) for gemm in chain]
    sized = ((output, [batch.places.size, gemm.real(own).size]) for gemm, own in cuts for output in gemm.outputs)
    results = {output: scratch(sizes, element_of(output)) for output, sizes in sized}
    whole = Span.whole(batch.places.size), Span.whole(group.leader.extents[K])
    parts = [_of_expert(gemm, batch, gathered).part(whole[0], own, whole[1]) for gemm, own in cuts]
    for (gemm, own), part in zip(cuts, parts, strict=True):
        place = Place(part.place.columns, batch.places.offset, own.offset, Index(0))
        _into(results, gemm, replace(part, place=place), routing).emit()
    for gemm, own in cuts:
        for output in (each for at, each in enumerate(gemm.outputs) if at not in gemm.transient):
            _scatter(results[output], output, routing, batch.places, gemm.real(own), gemm.adds)


def _gather(matrix: ir.Value, routing: Routing, places: Span, is_padded: bool) -> ir.Value:
    width = dim(matrix, 1)
    rows = scratch([places.size, width], element_of(matrix), [places.size, width + 4 * ROW_PADDING * is_padded])
    with loop(0, places.size) as each:
        row = routing.row_at(places.offset + each.index) // routing.width
        copy(subview(matrix, [row, None]), subview(rows, [each.index, None]))
    return rows


def _scatter(rows: ir.Value, output: ir.Value, routing: Routing, places: Span, columns: Span, adds: int | None) -> None:
    with loop(0, places.size) as each:
        row = routing.row_at(places.offset + each.index) // (adds or 1)
        source, target = subview(rows, [each.index, None]), subview(output, [row, columns])
        maps = [ir.AffineMap.get_identity(1)] * 2
        generic([source], [target], maps, lambda item, old: [add(old, item) if adds else item])


def _into(results: dict[ir.Value, ir.Value], whole: Gemm, part: Gemm, routing: Routing) -> Gemm:
    """Has a part write to the buffers that stand for the outputs. Its epilogue is told each row's own number."""

    def epilogue(place: ir.Value, column: ir.Value, sums: ir.Value, *rest: ir.Value) -> Sequence[ir.Value]:
        assert whole.epilogue is not None
        position, given = [routing.row_at(Index(place)), Index(column)], iter(rest)
        inputs = [
            next(given) if value in results else memref.load(value, values(indices_at(map, position)))
            for value, map in whole.inputs
        ]
        return whole.epilogue(*values(position), sums, *inputs, *given)

    links = tuple(Operand(results[value], map) for value, map in whole.inputs if value in results)
    return replace(part, outputs=tuple(map(results.__getitem__, whole.outputs)), inputs=links, epilogue=epilogue)


def _of_expert(gemm: Gemm, batch: Batch, gathered: dict[ir.Value, ir.Value]) -> Gemm:
    """Returns the product of the batch's rows by all of its expert's weights, with nowhere to put its sums yet."""
    staged = None if gemm.staged == gemm.activations else gemm.staged  # the gathered rows are padded already

    def parameter(operand: Operand) -> Operand:
        return Operand(gathered.get(operand.value, operand.value), operand.map).of_product({-1: batch.expert})

    return replace(
        gemm,
        lhs=gathered[gemm.lhs],
        rhs=subview(gemm.rhs, [batch.expert, *[None] * (gemm.rhs.type.rank - 1)]),
        parameters=tuple(map(parameter, gemm.parameters)),
        sizes=(batch.places.size, *gemm.extents[N:]),
        loops=Loops(),
        outputs=(),
        inputs=(),
        choices=None,
        adds=None,
        staged=staged,
        fresh_rows=False,
    )
