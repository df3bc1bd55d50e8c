"""The options of `compile` and `export`, checked."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION, MAX_THREADS
from ..passes.machine.target import Target
from ..storage.stored import State
from .targets import emulating, is_allowed_here, resolve_target

Settings = dict[str, dict[str, int]]  # options, by pass

# Each level of blocking: the pass that takes it, that pass's options, and the most that each may be.
_LEVELS = {
    "threads": ("tile-threads", ("m", "n", "k"), MAX_THREADS),
    "cache": ("tile-cache", ("mc", "nc", "kc"), MAX_DIMENSION),
    "register": ("select-instruction", ("mr", "nr"), MAX_DIMENSION),
}


@dataclass(frozen=True)
class Blocking:
    """Overrides the levels that it names, for every GEMM of the graph."""

    __module__ = "gemmc"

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

    def _settings(self) -> Settings:
        settings = {
            name: dict(zip(options, sizes, strict=True))
            for level, (name, options, _) in _LEVELS.items()
            if (sizes := getattr(self, level))
        }
        if self.cache:  # which a row or two would otherwise pass by
            settings["stream-panels"] = {"runs": 1}
        if self.max_k_slices:
            settings.setdefault("tile-threads", {})["max-k-slices"] = self.max_k_slices
        return settings


@dataclass(frozen=True)
class Options:
    target: Target
    threads: int | None  # as given, where `target` has what that came to
    blocking: Blocking
    emulate: bool

    @classmethod
    def checked(cls, target: Any, threads: Any, blocking: Any, emulate: Any = False) -> Self:
        if not isinstance(blocking, Blocking | None):
            raise Error(f"blocking must be a gemmc.Blocking, not {type(blocking).__name__}")
        require_flag("emulate", emulate)
        chosen = resolve_target(target, _thread_count(threads, blocking := blocking or Blocking()))
        return cls(emulating(chosen) if emulate else chosen, threads and chosen.threads, blocking, emulate)

    @property
    def settings(self) -> Settings:
        return self.blocking._settings()

    def to_state(self) -> State:
        return {
            "target": str(self.target.name),
            "instructions": self.target.instructions,
            "threads": self.threads,
            "blocking": dataclasses.asdict(self.blocking),
            "emulate": self.emulate,
        }

    @classmethod
    def for_this_cpu(cls, state: State) -> Self:
        """Restores pickled options.

        A target that may not run here becomes the host, without the blocks sized for it.
        """
        name = state["target"] if state["emulate"] or is_allowed_here(state["target"]) else "host"
        options = cls.checked(name, state["threads"], Blocking(**state["blocking"]), state["emulate"])
        if options.target.instructions == tuple(state["instructions"]):
            return options
        return dataclasses.replace(options, blocking=dataclasses.replace(options.blocking, cache=None, register=None))


def require_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise Error(f"{name} must be True or False, not {value!r:.60}")
    return value


def _thread_count(threads: Any, blocking: Blocking) -> Any:
    if blocking.threads is None:
        return threads
    m, n, k = blocking.threads
    if threads is None:
        return require_count("the product of Blocking's threads", m * n * k, MAX_THREADS)
    if m * n * k > require_count("threads", threads, MAX_THREADS):
        raise Error(f"Blocking's threads {blocking.threads} need {m * n * k} threads, but threads={threads}")
    return threads
