"""`gemmc.compile`: from the cache if it can, and otherwise through the passes."""

from collections.abc import Sequence
from typing import Any

from .cache import cached
from .graph import Graph
from .layer import Layer
from .options import Blocking, Options
from .outline import Outline, outline_of
from .passes.support.errors import Error
from .program import Kernel
from .runtime.executable import Embedding
from .tuning.lookup import Budget, results_for
from .tuning.records import Record


def compile(
    graph: Graph | str,
    target: str = "host",
    threads: int | None = None,
    tune: bool | float = False,
    *,
    blocking: Blocking | None = None,
    emulate: bool = False,
) -> Layer:
    """Compiles a `Graph`, or MLIR text with one `func.func` of linalg on tensors, into a callable layer.

    `tune=True` times candidate kernels first, and `tune=SECONDS` does so for at most about that long.
    """
    require_graph("compile", graph)
    return build_layer(graph, Options.checked(target, threads, blocking, emulate), Budget.checked(tune))


def require_graph(caller: str, graph: Any) -> None:
    if not isinstance(graph, Graph | str):
        raise Error(f"{caller} takes a gemmc.Graph or MLIR text as a str, not {type(graph).__name__}")
    if isinstance(graph, Graph):
        graph._schedule()


def key_of(graph: Graph | str) -> Outline | str:
    return outline_of(graph) if isinstance(graph, Graph) else str.__str__(graph)


def build_layer(
    graph: Graph | str,
    options: Options,
    budget: Budget | None = None,
    carried: Sequence[Record] = (),
    embedding: Embedding | None = None,
) -> Layer:
    """`carried` are tuning results that came in a pickle."""
    outline = key_of(graph)
    tuning = results_for(graph, outline, options, budget, carried)
    schedules = tuning.schedules

    def build() -> Kernel:
        from . import lowering

        return lowering.build(lowering.source_of(graph, options.target, options.settings, schedules))

    kernel = cached(("kernel", outline, options.target, options.settings, schedules), build)
    return Layer(kernel, outline, graph._constants() if isinstance(graph, Graph) else [], options, tuning, embedding)
