"""A profile: the log of kernels, summed by kernel and set beside the machine's limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ..arrays.conversion import Array
from ..machine.host import host
from ..passes.core.errors import Error
from ..process.tables import aligned
from ..runtime.preparation import LOADED_KERNELS
from .log import logging_kernels, now


class KernelTime(NamedTuple):
    """The calls of one kernel that have the same kind of limit."""

    name: str
    calls: int
    seconds: float
    operations: int  # two for each multiply-accumulate
    bytes: int
    bound: str  # "arithmetic" or "memory"
    least_seconds: float  # that the limit allows

    @property
    def share_of_limit(self) -> float:
        return self.least_seconds / self.seconds


class Profile:
    """What `gemmc.profile` gives. Print it, or read `seconds`, `outside_seconds` and `kernels`."""

    _log: Array | None = None
    _kernels: list[KernelTime] | None = None
    seconds: float

    @property
    def outside_seconds(self) -> float:
        """The time in which no kernel ran."""
        log = np.sort(self._entries(), order="start")
        reached = np.maximum.accumulate(log["stop"])  # the calls of several threads may overlap
        covered = reached - np.maximum(log["start"], np.r_[0, reached][:-1])
        return self.seconds - int(covered.sum()) / 1e9

    @property
    def kernels(self) -> list[KernelTime]:
        """Lists them, the longest first. The first reading measures the limits, which takes a second or two."""
        if self._kernels is None:
            self._kernels = self._summed()
        return self._kernels

    def _summed(self) -> list[KernelTime]:
        from .limits import arithmetic_rate, memory_rate

        log = self._entries()
        # The weights decide which cache the weights come from. Other kernels read what was written just before.
        multiplied = log[log["products"] > 0]
        addresses, numbers = np.unique(multiplied["address"], return_inverse=True)
        np.maximum.at(sizes := np.zeros(len(addresses), np.int64), numbers, multiplied["bytes"])
        found = []
        for number in np.unique(log["kernel"]).tolist():
            own, (name, instruction, threads) = log[log["kernel"] == number], LOADED_KERNELS[number]
            reading = own["bytes"] / memory_rate(int(sizes.sum() if instruction else own["bytes"].max()), threads)
            computing = own["products"] / (arithmetic_rate(instruction, threads) if instruction else 1)
            for bound, chosen in ("arithmetic", computing > reading), ("memory", computing <= reading):
                if len(calls := own[chosen]):
                    seconds = max(int((calls["stop"] - calls["start"]).sum()), 1) / 1e9
                    work = 2 * int(calls["products"].sum()), int(calls["bytes"].sum())
                    least = float(np.maximum(reading, computing)[chosen].sum())
                    found.append(KernelTime(name, len(calls), seconds, *work, bound, least))
        return sorted(found, key=lambda kernel: -kernel.seconds)

    def _entries(self) -> Array:
        if self._log is None:
            raise Error("a profile has its figures only once its `with` block has run to the end")
        return self._log

    def __str__(self) -> str:
        def spent(seconds: float) -> list[str]:
            return [f"{1e3 * seconds:.3f}", f"{seconds / self.seconds:.1%}"]

        rows = [["kernel", "calls", "ms", "of all", "Gop/s", "GB/s", "of limit", "limit"]]
        for each in self.kernels:
            rates = (f"{count / each.seconds / 1e9:.0f}" if count else "" for count in (each.operations, each.bytes))
            share = f"{each.share_of_limit:.0%}"
            rows.append([each.name, str(each.calls), *spent(each.seconds), *rates, share, each.bound])
        rows.append(["outside kernels", "", *spent(self.outside_seconds), *[""] * 4])
        return "\n".join([f"{1e3 * self.seconds:.3f} ms on {host().model}", *aligned(rows, "<>>>>>><")])


@contextmanager
def profile() -> Iterator[Profile]:
    """Times every CPU kernel that runs within the block, in any layer or model and on any thread."""
    result = Profile()
    with logging_kernels() as so_far:
        start = now()
        yield result
        stop, log = now(), so_far()
    result.seconds, result._log = max(stop - start, 1) / 1e9, log[(log["start"] >= start) & (log["stop"] <= stop)]
