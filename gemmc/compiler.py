"""`gemmc.compile` and its options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .graph import Graph
from .layer import Layer
from .passes.support.errors import Error, InternalError, require_count
from .passes.support.limits import MAX_DIMENSION, MAX_THREADS
from .passes.support.target import Target
from .targets import emulating, resolve_target

# Each level of blocking: the pass that takes it, that pass's options, and the most that each may be.
_LEVELS = {
    "threads": ("tile-threads", ("m", "n", "k"), MAX_THREADS),
    "cache": ("tile-cache", ("mc", "nc", "kc"), MAX_DIMENSION),
    "register": ("select-instruction", ("mr", "nr"), MAX_DIMENSION),
}


@dataclass(frozen=True)
class Blocking:
    """Overrides the levels that it names, for every GEMM of the graph."""

    threads: tuple[int, int, int] | None = None  # how many threads divide M, N and K
    cache: tuple[int, int, int] | None = None  # Mc, Nc and Kc, in elements
    register: tuple[int, int] | None = None  # Mr and Nr, in elements
    max_k_slices: int | None = None  # the most that gemmc may choose, when `threads` is left to it

    def __post_init__(self) -> None:
        for level, (_, options, most) in _LEVELS.items():
            if (sizes := getattr(self, level)) is None:
                continue
            if not isinstance(sizes, Sequence) or len(sizes) != len(options):
                raise Error(f"Blocking's {level} must be a tuple ({', '.join(options)}), not {sizes!r:.60}")
            checked = (
                require_count(f"{name} in Blocking's {level}", x, most) for name, x in zip(options, sizes, strict=True)
            )
            object.__setattr__(self, level, tuple(checked))
        if self.max_k_slices is not None:
            object.__setattr__(self, "max_k_slices", require_count("max_k_slices", self.max_k_slices, MAX_THREADS))

    def _settings(self) -> dict[str, dict[str, int]]:
        settings = {
            name: dict(zip(options, sizes, strict=True))
            for level, (name, options, _) in _LEVELS.items()
            if (sizes := getattr(self, level))
        }
        if self.max_k_slices:
            settings.setdefault("tile-threads", {})["max-k-slices"] = self.max_k_slices
        return settings


def compile(
    graph: Graph | str,
    target: str = "host",
    threads: int | None = None,
    tune: bool = False,
    *,
    blocking: Blocking | None = None,
    emulate: bool = False,
) -> Layer:
    """Compiles a `Graph`, or MLIR text with one `func.func` of linalg on tensors, into a callable layer."""
    chosen = checked_target("compile", graph, target, threads, blocking)
    if tune is not False:
        raise Error("gemmc has no autotuner, so tune must be False; choose blocks yourself with blocking=")
    if not isinstance(emulate, bool):
        raise Error(f"emulate must be True or False, not {emulate!r:.60}")

    from . import lowering
    from .passes.pipeline import internal_error

    source, constants = lowering.source_of(
        graph, emulating(chosen) if emulate else chosen, (blocking or Blocking())._settings()
    )
    program, remarks = lowering.lower(source)
    try:
        return Layer(source, program, remarks, constants)
    except InternalError as fault:
        raise internal_error("LLVM", fault, source, ["--gemmc-pipeline", "--run"]) from fault


def checked_target(caller: str, graph: Any, target: Any, threads: Any, blocking: Any) -> Target:
    """Checks the arguments that `compile` and `export` share."""
    if not isinstance(graph, Graph | str):
        raise Error(f"{caller} takes a gemmc.Graph or MLIR text as a str, not {type(graph).__name__}")
    if not isinstance(blocking, Blocking | None):
        raise Error(f"blocking must be a gemmc.Blocking, not {type(blocking).__name__}")
    return resolve_target(target, _thread_count(threads, blocking or Blocking()))


def _thread_count(threads: Any, blocking: Blocking) -> Any:
    if blocking.threads is None:
        return threads
    m, n, k = blocking.threads
    if threads is None:
        return require_count("the product of Blocking's threads", m * n * k, MAX_THREADS)
    if m * n * k > require_count("threads", threads, MAX_THREADS):
        raise Error(f"Blocking's threads {blocking.threads} need {m * n * k} threads, but threads={threads}")
    return threads
