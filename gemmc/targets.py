"""The named targets, and what `"host"` means on this machine."""

from typing import Any

from .host import Host, default_threads, host
from .passes.support.errors import Error, require_count
from .passes.support.instructions import INSTRUCTIONS
from .passes.support.limits import MAX_THREADS
from .passes.support.target import AVX2, AVX512, FEATURES, Target

TARGETS = {
    "avx2": AVX2,
    "avx-vnni": (*AVX2, "avxvnni"),
    "avx512": AVX512,
    "avx512-vnni": (*AVX512, "avx512vnni"),
    "avx512-bf16": (*AVX512, "avx512vnni", "avx512bf16"),
}

# The smallest of any core with AVX2, for a system that does not report its caches.
_LEAST_L2 = 256 << 10


def resolve_target(name: Any, threads: Any, machine: Host | None = None) -> Target:
    """A named target has exactly its own features. Caches and tuning are always this machine's."""
    if not isinstance(name, str) or name not in ("host", *TARGETS):
        raise Error(f"unknown target {name!r:.60}; choose from host, {', '.join(TARGETS)}")
    machine = machine or host()
    features = TARGETS.get(name) or _usable_features(machine)
    instructions = [record.name for record in INSTRUCTIONS.values() if set(record.features) <= set(features)]
    is_amd, l2 = machine.vendor == "amd", machine.caches.get(2, _LEAST_L2)
    if name == "host" and not is_amd and "vdpbf16ps.512" in instructions:
        instructions.remove("vdpbf16ps.512")  # twice the speed of FMA on Zen, but half of it on Intel's cores
    return Target(
        name=name,
        features=features,
        instructions=tuple(instructions),
        # Weights stream from L2 rather than sit in L1, which leaves the sums in registers over a long K.
        # Zen's L3 is fast enough to feed the micro-kernel too; a Xeon's is not.
        budgets=(l2 // 4, l2 // 2, 2 * l2 if is_amd else 3 * l2 // 4),
        threads=default_threads() if threads is None else require_count("threads", threads, MAX_THREADS),
        decode_cost=0 if is_amd else 1,  # Zen converts on pipes of its own; Intel's cores on the FMA ports
    )


def _usable_features(machine: Host) -> tuple[str, ...]:
    if missing := set(AVX2) - machine.features:
        raise Error(f"this CPU, {machine.model}, lacks {', '.join(sorted(missing))}; gemmc needs x86-64 with AVX2")
    has_avx512 = machine.features.issuperset(AVX512)
    return tuple(
        name for name in FEATURES if name in machine.features and (has_avx512 or not name.startswith("avx512"))
    )


def missing_features(target: Target) -> list[str]:
    return [feature for feature in target.features if feature not in host().features]
