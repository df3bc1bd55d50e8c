"""From a target's name to its record, and what `"host"` means on this machine."""

import difflib
import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_THREADS
from ..passes.machine.instructions import INSTRUCTIONS
from ..passes.machine.target import AMX, Target, architecture_of, usable
from .cpus import CPUS, TARGETS, typical_cpu
from .host import Host, default_threads, host, may_use_tiles

GPU_TARGETS = "gfx90a", "gfx942", "sm_80", "sm_90", "opencl"  # only their names, so that nothing of theirs is loaded

# For a system that does not report its caches.
_LEAST_L1, _LEAST_L2 = 32 << 10, 256 << 10
# Zen converts on pipes of its own, and Intel's cores on the FMA ports. Arm's convert on only some of theirs.
_DECODE_COSTS = {"amd": 0, "arm": 2}
_TWELVE_WAYS = 48 << 10  # bytes of an L1 that has them


def is_gpu(name: Any) -> bool:
    return isinstance(name, str) and name in GPU_TARGETS


def resolve_target(name: Any, threads: Any, machine: Host | None = None) -> Target:
    """Returns the `Target` for a name.

    A named target has exactly its own features, and is tuned for this machine if it runs here.
    """
    machine = machine or host()
    if isinstance(name, str) and name == "host":
        features = _host_features(machine)
    else:
        features = _named_features(name, "target")
        machine = CPUS.get(name) or (machine if machine.features.issuperset(features) else typical_cpu(name))
    instructions = [record.name for record in INSTRUCTIONS.values() if set(record.features) <= set(features)]
    is_amd, l1, l2 = machine.vendor == "amd", machine.caches.get(1, _LEAST_L1), machine.caches.get(2, _LEAST_L2)
    is_late_zen = is_amd and "avx512f" in machine.features
    if name not in TARGETS and not is_amd and "avx512bf16" in features and "amx-bf16" not in features:
        instructions.remove("vdpbf16ps.512")  # twice the speed of FMA on Zen, but half of it on Intel's cores
    return Target(
        name=name,
        features=features,
        instructions=tuple(instructions),
        # Weights stream from L2 rather than sit in L1, which leaves the sums in registers over a long K.
        # Zen's L3 is fast enough to feed the micro-kernel too; a Xeon's is not.
        budgets=(l2 // 4, l2 // 2, 2 * l2 if is_amd else 3 * l2 // 4, 2 * l1 // 3),
        threads=default_threads() if threads is None else require_count("threads", threads, MAX_THREADS),
        decode_cost=_DECODE_COSTS.get(machine.vendor, 1),
        # Measured on Ice Lake. Zen 4 and Sapphire Rapids, which have bf16, are later designs.
        has_slow_loads="avx512f" in features and "avx512bf16" not in machine.features,
        # One stream gets three quarters of the bandwidth on Ice Lake. On Zen 5 it gets all, and several get less.
        most_streams=1 if is_late_zen else 4,
        spares_caches=is_late_zen,  # measured on Zen 5; Intel's cores would bypass L2
        pads_rows=not (is_amd and l1 >= _TWELVE_WAYS),  # Zen 5 loses up to 8% by the copy
        has_slow_permutes=is_amd and not is_late_zen,  # measured on Zen 3
        # Elsewhere such code may be a hundred times slower, so a target that names only features never has it.
        has_quick_denormals="znver3" in machine.model and name not in TARGETS,
    )


def emulating(target: Target) -> Target:
    """Returns `target` as this CPU can run it: with plain code for AMX and any other instruction that it lacks."""
    present = host().features - set(AMX)
    features = usable(present & set(target.features)) or usable(present)
    absent = (name for name in target.instructions if not set(INSTRUCTIONS[name].features) <= set(features))
    return replace(target, features=features, emulated=tuple(absent))


def why_not_runnable(target: Target) -> str | None:
    if missing := [feature for feature in target.features if feature not in host().features]:
        return f"this CPU cannot run code for {target.name}: it lacks {', '.join(missing)}"
    if "amx-tile" in target.features and not may_use_tiles():
        return f"this process cannot run code for {target.name}: the system refuses it amx-tile, which needs Linux 5.16"
    return None


def is_allowed_here(name: str) -> bool:
    """Whether this CPU has the target's features, within what `GEMMC_TARGET` leaves it."""
    return name == "host" or set(_named_features(name, "target")) <= set(_host_features(host()))


def _named_features(name: Any, what: str) -> tuple[str, ...]:
    if isinstance(name, str) and (name in TARGETS or name in CPUS):
        return usable(TARGETS.get(name) or CPUS[name].features)
    if is_gpu(name):
        raise Error(f"the {what} {name} is a GPU, but this takes only a CPU, such as host; gemmc.compile takes a GPU")
    known = [*TARGETS, *GPU_TARGETS]
    similar = difflib.get_close_matches(f"{name!s:.60}".lower(), known, n=1)
    raise Error(
        f"unknown {what} {name!r:.60}; choose from host, {', '.join(known)}, or LLVM's name for a CPU"
        + (f" (did you mean {similar[0]}?)" if similar else ", such as znver4")
    )


def _host_features(machine: Host) -> tuple[str, ...]:
    features: Collection[str] = machine.features
    if (cap := os.environ.get("GEMMC_TARGET", "").strip()) not in ("", "host"):
        features = machine.features.intersection(_named_features(cap, "GEMMC_TARGET"))
        if not features:
            raise Error(f"GEMMC_TARGET={cap} is for another architecture than this {architecture_of(machine.features)}")
    if "amx-tile" in features and not may_use_tiles():
        features = set(features) - set(AMX)
    return usable(features)
