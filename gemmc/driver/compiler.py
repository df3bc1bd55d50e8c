"""`gemmc.compile`: from the cache if it can, and otherwise through the passes."""

from collections.abc import Sequence
from typing import Any

from ..graph.outline import Outline, outline_of
from ..graph.paths import refuse_path
from ..graph.values import Graph, Value, constant_array
from ..machine.options import Blocking, Options
from ..machine.targets import is_gpu
from ..passes.core.errors import Error
from ..runtime.executable import Embedding, Executable
from ..runtime.program import Kernel, Program
from ..storage.cache import cached
from ..storage.stored import State
from ..tuning.cpu_space import CpuSpace
from ..tuning.lookup import Budget, results_for
from ..tuning.records import Record
from .layer import Layer


def compile(
    graph: Graph | str,
    target: str = "host",
    threads: int | None = None,
    tune: bool | float = False,
    *,
    blocking: Blocking | None = None,
    emulate: bool = False,
    instance: str | None = None,
) -> Layer:
    """Compiles a `Graph`, or MLIR text with one `func.func` of linalg on tensors, into a callable layer.

    `tune=True` times candidate kernels first, and `tune=SECONDS` does so for at most about that long.
    `blocking` overrides the tiles for a CPU, and `instance`, a name from `gemmc instances`, for a GPU.
    """
    require_graph("compile", graph)
    if is_gpu(target):
        from ..gpu import compiler, options

        for_gpu = options.GpuOptions.checked(target, instance, emulate, threads=threads, blocking=blocking)
        return compiler.build_layer(graph, for_gpu, Budget.checked(tune))
    if instance is not None:
        raise Error("instance is for GPU targets; to choose a CPU's tiles, give a gemmc.Blocking as blocking")
    return build_layer(graph, Options.checked(target, threads, blocking, emulate), Budget.checked(tune))


def rebuild_layer(graph: Graph | str, stored: State, carried: Sequence[Record]) -> Layer:
    """From a pickle. A layer for a GPU stays one, whether or not there is a GPU here."""
    if not is_gpu(stored["target"]):
        return build_layer(graph, Options.for_this_cpu(stored), carried=carried)
    from ..gpu import compiler, options

    return compiler.build_layer(graph, options.GpuOptions.for_this_device(stored), carried=carried)


def require_graph(caller: str, graph: Any) -> None:
    refuse_path(graph, f"{caller} takes a gemmc.Graph or MLIR text", "read it with Path.read_text() first")
    if not isinstance(graph, Graph | str):
        raise Error(f"{caller} takes a gemmc.Graph or MLIR text as a str, not {type(graph).__name__}")
    if isinstance(graph, Graph):
        graph._schedule()


def key_of(graph: Graph | str) -> Outline | str:
    return outline_of(graph) if isinstance(graph, Graph) else str.__str__(graph)


def constants_of(graph: Graph | str) -> list[Value]:
    return graph._constants() if isinstance(graph, Graph) else []


def build_layer(
    graph: Graph | str,
    options: Options,
    budget: Budget | None = None,
    carried: Sequence[Record] = (),
    embedding: Embedding | None = None,
) -> Layer:
    """`carried` are tuning results that came in a pickle."""
    outline, constants = key_of(graph), constants_of(graph)
    tuning = results_for(graph, outline, CpuSpace(options), budget, carried)
    schedules = tuning.schedules

    def build() -> Kernel[Program]:
        from ..lowering import stages as lowering

        return lowering.build(lowering.source_of(graph, options.target, options.settings, schedules))

    kernel = cached(("kernel", outline, options.target, options.settings, schedules), build)
    executable = Executable(kernel.program, kernel.code, list(map(constant_array, constants)), embedding)
    return Layer(kernel, executable, outline, constants, options, tuning)
