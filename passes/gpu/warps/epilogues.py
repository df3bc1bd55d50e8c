"""From the sums in a block's registers, through the epilogue, to its results."""

from collections.abc import Sequence
from functools import reduce

from ...ir.index import Index, dim, loop
from ...ir.lookups import is_below
from ...ir.mlir import arith, ir
from ..ir.accesses import scalars_of
from ..ir.bodies import compute_run
from ..ir.launches import barrier, only_if
from ..machine.instances import Instance
from .shared_tiles import SharedTile
from .warp_tiles import Strip

Bands = Sequence[Sequence[Strip]]  # a thread's sums, by the row of warp tiles; rows count from the top of that band


def store_directly(epilogue: ir.OpView, instance: Instance, bands: Bands) -> None:
    height = instance.block[0] // len(bands)
    for number, runs in enumerate(bands):
        for row, column, sums in runs:
            length = min(len(sums), instance.vectors[2])
            for at in range(0, len(sums), length):
                _finish(epilogue, instance, Strip(row + number * height, column + at, sums[at : at + length]))


def store_shuffled(
    epilogue: ir.OpView, instance: Instance, bands: Bands, memory: ir.Value, layer: Index, thread: Index, threads: int
) -> None:
    """Stores a band at a time through shared memory, so that neighbouring threads take neighbouring vectors.

    If the warps divide K, each `layer` of them has a band of its own, and those are added in order.
    """
    height, width, layers = instance.block[0] // len(bands), instance.block[1], instance.warps[2]
    tile = SharedTile(memory, 0, (layers, height, width), ir.F32Type.get())
    length = min(instance.vectors[2], max(height * width // threads, 1))
    count = height * width // length
    for number, runs in enumerate(bands):
        barrier()  # for the last readers of this memory
        for run in runs:
            tile.write(layer, *run)
        barrier()
        with loop(0, count, threads) as turn, only_if([is_below(thread, count)] if count < threads else []):
            patch = turn.index + thread
            row, column = patch // (width // length), patch % (width // length) * length
            terms = (scalars_of(*tile.read(Index(each), row, column, length)) for each in range(layers))
            sums = [reduce(arith.addf, each) for each in zip(*terms, strict=True)]
            _finish(epilogue, instance, Strip(row + number * height, column, sums))


def _finish(epilogue: ir.OpView, instance: Instance, run: Strip) -> None:
    position, result = run[:2], epilogue.outputs[0]
    edges = [is_below(at, dim(result, axis)) for axis, at in enumerate(position) if "mn"[axis] in instance.padded]
    with only_if(edges):
        compute_run(epilogue, position, len(run.sums), {0: run.sums})
