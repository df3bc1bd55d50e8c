"""What this machine has: its CPU, its caches, and the cores that this process may use."""

import ctypes
import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_THREADS
from .features import ARM, TILE_PERMISSION


@dataclass(frozen=True)
class Host:
    model: str
    vendor: str  # "amd", "arm" or "other"
    features: frozenset[str]
    caches: dict[int, int]  # bytes of data cache by level, as far as the system reports them


@functools.cache
def host() -> Host:
    lines = (line.partition(":") for line in _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines())
    cpuinfo = {key.strip(): value.strip() for key, _, value in lines}
    name, architecture = llvm.get_host_cpu_name(), llvm.get_process_triple().partition("-")[0]
    if architecture in ("aarch64", "arm64"):
        vendor, features = "arm", _arm_features()
    elif architecture == "x86_64":
        features = {feature for feature, present in llvm.get_host_cpu_features().items() if present}
        vendor = "amd" if "sse4a" in features else "other"  # only AMD's cores have SSE4a
    else:
        raise Error(f"gemmc runs on x86-64 and AArch64, not on {architecture}")
    return Host(
        model=f"{cpuinfo['model name']} ({name})" if "model name" in cpuinfo else name,
        vendor=vendor,
        features=frozenset(features),
        caches=_apple_caches() if sys.platform == "darwin" else read_caches(Path("/sys/devices/system/cpu/cpu0/cache")),
    )


def _arm_features() -> set[str]:
    """Asks the operating system for this Arm CPU's features, since LLVM does not report them on every system."""
    if sys.platform == "darwin":
        return {"neon", *(name for name, flag in ARM.items() if _sysctl(flag.sysctl))}
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return {"neon", *(name for name, flag in ARM.items() if getauxval(flag.word) >> flag.bit & 1)}


def _sysctl(name: str) -> int:
    """Reads a number from macOS's sysctl, or returns 0 if there is no such entry."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return value.value


def _apple_caches() -> dict[int, int]:
    """Returns a performance core's cache sizes by level, with its share of the cluster's L2."""
    level1, level2, sharers = (_sysctl(f"hw.perflevel0.{x}") for x in ("l1dcachesize", "l2cachesize", "cpusperl2"))
    return {level: size for level, size in {1: level1, 2: level2 // max(sharers, 1)}.items() if size}


@functools.cache
def may_use_tiles() -> bool:
    """Asks Linux for AMX. It holds for every thread of the process, and for the children of a fork."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, TILE_PERMISSION)) == 0


def read_caches(folder: Path) -> dict[int, int]:
    caches = {}
    for cache in folder.glob("index*"):
        level, size = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if _read(cache / "type") != "Instruction" and level.isdigit() and size.isdigit() and int(size):
            caches[int(level)] = int(size) * 1024
    return dict(sorted(caches.items()))


def default_threads(root: Path = Path("/")) -> int:
    """Returns `GEMMC_NUM_THREADS`, or the CPUs that both the affinity mask and the container's quota allow."""
    if asked := os.environ.get("GEMMC_NUM_THREADS", "").strip():
        is_number = asked.isdecimal() and len(asked) < 10
        return require_count("GEMMC_NUM_THREADS", int(asked) if is_number else asked, MAX_THREADS)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, MAX_THREADS, *_quotas(root))


def _quotas(root: Path) -> list[int]:
    """Returns the CPU quota, in whole CPUs, of this process's cgroup (v1 or v2) and of each one above it."""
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
