"""Compiles a graph for a GPU, or takes its code from the cache, and loads it onto the device."""

from ..graph.source import Source, constants_of, key_of
from ..graph.values import constant_array
from ..process.haste import in_haste
from ..runtime.program import Compiled
from ..storage.cache import cached
from ..tuning.lookup import Tuning
from .executable import GpuExecutable
from .options import GpuOptions
from .program import GpuProgram


def executable_for(graph: Source, options: GpuOptions, tuning: Tuning) -> GpuExecutable:
    @in_haste()
    def build() -> Compiled[GpuProgram]:
        from . import lowering

        return lowering.build(lowering.source_of(graph, options, tuning.schedules))

    compiled = cached(("kernel", key_of(graph), options, tuning.schedules), build)
    return GpuExecutable(compiled, list(map(constant_array, constants_of(graph))))
