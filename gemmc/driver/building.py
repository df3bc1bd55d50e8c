"""Builds the parts of a layer: tunes it, takes its code from the cache or from the passes, and loads that."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..graph.graph import Graph
from ..graph.outline import Outline
from ..graph.source import Source, constants_of, key_of
from ..graph.values import Value, constant_array
from ..machine.options import Options
from ..machine.targets import is_gpu
from ..process.background import Background
from ..process.haste import in_haste
from ..runtime.executable import Embedding, Executable
from ..runtime.native import native_symbols
from ..runtime.preparation import Constant
from ..runtime.program import Compiled, Loaded, Program
from ..runtime.unpacking import Unpacking
from ..storage.cache import cached
from ..storage.stored import State
from ..tuning.cpu_space import CpuSpace
from ..tuning.lookup import Budget, Tuning, results_for
from ..tuning.records import Record
from ..weights.held import HeldArray
from ..weights.placed import Packing, PlacedCodes

if TYPE_CHECKING:
    from ..gpu.options import GpuOptions


class Build(NamedTuple):
    """What a `Layer` is made from."""

    compiled: Compiled[Any]
    executable: Loaded
    outline: Outline | str  # of a graph, or MLIR's text
    constants: list[Value]
    options: "Options | GpuOptions"
    tuning: Tuning


def build_for_cpu(
    graph: Source,
    options: Options,
    budget: Budget | None = None,
    carried: Sequence[Record] = (),
    embedding: Embedding | None = None,
) -> Build:
    """Builds a layer's parts for a CPU. `carried` are tuning results that came in a pickle."""
    key, constants = key_of(graph), constants_of(graph)
    tuning = results_for(graph, key, CpuSpace(options), budget, carried)
    schedules = tuning.schedules

    def build() -> Compiled[Program]:
        with in_haste(), Background(1) as background:
            background.start(native_symbols)  # LLVM compiles the thread pool while Python imports MLIR
            from ..lowering import stages as lowering

            settings = {**options.settings, "time-kernels": {"enabled": 1}}
            return lowering.build(lowering.source_of(graph, options.target, settings, schedules))

    compiled = cached(("layer", key, options.target, options.settings, schedules), build)
    executable = Executable(
        compiled.program, compiled.code, list(map(_unread, constants)), embedding, compiled.unpackings
    )
    return Build(compiled, executable, _outline(key), constants, options, tuning)


def packing_for(graph: Graph, options: Options) -> Packing | None:
    """Returns how a layer of the graph would pack its one weight's codes. It compiles no kernel."""

    def trace() -> dict[int, Unpacking]:
        with in_haste():
            from ..lowering import stages as lowering

            return lowering.unpackings_in(lowering.source_of(graph, options.target, options.settings))

    unpackings = cached(("unpackings", key_of(graph), options.target, options.settings), trace)
    of_codes = (unpackings.get(at) for at, each in enumerate(constants_of(graph)) if each._op == "codes")
    return next((each.packing for each in of_codes if each and not each.moves), None)


def build_for_gpu(
    graph: Source, options: "GpuOptions", budget: Budget | None = None, carried: Sequence[Record] = ()
) -> Build:
    from ..gpu.compiler import executable_for
    from ..gpu.tuning import GpuSpace

    key = key_of(graph)
    tuning = results_for(graph, key, GpuSpace(options), budget, carried)
    executable = executable_for(graph, options, tuning)
    return Build(executable.compiled, executable, _outline(key), constants_of(graph), options, tuning)


def _unread(constant: Value) -> Constant:
    return (
        held
        if isinstance(held := constant._parameters[0], HeldArray | PlacedCodes)
        else partial(constant_array, constant)
    )


def _outline(key: Outline | tuple[str, str]) -> Outline | str:
    return key if isinstance(key, Outline) else key[0]


def rebuild(graph: Source, stored: State, carried: Sequence[Record]) -> Build:
    """Builds a pickled layer with its stored options. One for a GPU stays so, whether or not there is a GPU here."""
    if not is_gpu(stored["target"]):
        return build_for_cpu(graph, Options.for_this_cpu(stored), carried=carried)
    from ..gpu.options import GpuOptions

    return build_for_gpu(graph, GpuOptions.for_this_device(stored), carried=carried)
