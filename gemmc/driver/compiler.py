"""`gemmc.compile`: checks its arguments, and builds a layer for a CPU or for a GPU."""

from typing import Any

from ..graph.graph import Graph
from ..graph.paths import refuse_path
from ..machine.options import Blocking, Options
from ..machine.targets import is_gpu
from ..passes.core.errors import Error
from ..tuning.lookup import Budget
from .building import build_for_cpu, build_for_gpu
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
        from ..gpu.options import GpuOptions

        for_gpu = GpuOptions.checked(target, instance, emulate, threads=threads, blocking=blocking)
        return Layer(build_for_gpu(graph, for_gpu, Budget.checked(tune)))
    if instance is not None:
        raise Error("instance is for GPU targets; to choose a CPU's tiles, give a gemmc.Blocking as blocking")
    return Layer(build_for_cpu(graph, Options.checked(target, threads, blocking, emulate), Budget.checked(tune)))


def require_graph(caller: str, graph: Any) -> None:
    refuse_path(graph, f"{caller} takes a gemmc.Graph or MLIR text", "read it with Path.read_text() first")
    if not isinstance(graph, Graph | str):
        raise Error(f"{caller} takes a gemmc.Graph or MLIR text as a str, not {type(graph).__name__}")
    if isinstance(graph, Graph):
        graph._schedule()
