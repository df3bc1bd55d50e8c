"""`gemmc.compile` for a GPU."""

from collections.abc import Sequence

from ..driver.compiler import constants_of, key_of
from ..driver.layer import Layer
from ..graph.values import Graph, constant_array
from ..runtime.program import Kernel
from ..storage.cache import cached
from ..tuning.lookup import Budget, Tuning, results_for
from ..tuning.records import Record
from .executable import GpuExecutable
from .options import GpuOptions
from .program import GpuProgram
from .tuning import GpuSpace


def build_layer(
    graph: Graph | str, options: GpuOptions, budget: Budget | None = None, carried: Sequence[Record] = ()
) -> Layer:
    return layer_with(graph, options, results_for(graph, key_of(graph), GpuSpace(options), budget, carried))


def layer_with(graph: Graph | str, options: GpuOptions, tuning: Tuning) -> Layer:
    outline, constants = key_of(graph), constants_of(graph)

    def build() -> Kernel[GpuProgram]:
        from . import lowering

        return lowering.build(lowering.source_of(graph, options, tuning.schedules))

    kernel = cached(("kernel", outline, options, tuning.schedules), build)
    executable = GpuExecutable(kernel, list(map(constant_array, constants)))
    return Layer(kernel, executable, outline, constants, options, tuning)
