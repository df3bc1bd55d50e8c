"""What this machine has: its CPU, its caches, and the cores that this process may use."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from .passes.support.errors import require_count
from .passes.support.limits import MAX_THREADS


@dataclass(frozen=True)
class Host:
    model: str
    vendor: str
    features: frozenset[str]
    caches: dict[int, int]  # bytes of data cache by level, as far as the system reports them


@functools.cache
def host() -> Host:
    import llvmlite.binding as llvm

    reported = llvm.get_host_cpu_features()
    lines = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines())
    cpuinfo = {key.strip(): value.strip() for key, _, value in lines}
    name = llvm.get_host_cpu_name()
    return Host(
        model=f"{cpuinfo['model name']} ({name})" if "model name" in cpuinfo else name,
        vendor="amd" if reported.get("sse4a") else "other",  # only AMD's cores have SSE4a
        features=frozenset(feature for feature, present in reported.items() if present),
        caches=read_caches(Path("/sys/devices/system/cpu/cpu0/cache")),
    )


def read_caches(folder: Path) -> dict[int, int]:
    caches = {}
    for cache in folder.glob("index*"):
        level, size = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if _read(cache / "type") != "Instruction" and level.isdigit() and size.isdigit() and int(size):
            caches[int(level)] = int(size) * 1024
    return dict(sorted(caches.items()))


def default_threads(root: Path = Path("/")) -> int:
    """`GEMMC_NUM_THREADS`, or the CPUs that both the affinity mask and the container's quota allow."""
    if asked := os.environ.get("GEMMC_NUM_THREADS", "").strip():
        is_number = asked.isdecimal() and len(asked) < 10
        return require_count("GEMMC_NUM_THREADS", int(asked) if is_number else asked, MAX_THREADS)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, MAX_THREADS, *_quotas(root))


def _quotas(root: Path) -> list[int]:
    """Whole CPUs, from this process's cgroup and every one above it, in either version of the interface."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount, own = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(path.lstrip("/"))
        for group in (mount / part for part in (own, *own.parents)):
            limit = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
            if all(number.isdigit() for number in limit):
                quotas.append(max(int(limit[0]) // int(limit[1]), 1))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
