"""`gemmc info`."""

from importlib import metadata

from .. import __version__
from ..arrays.dtypes import FLOATS
from ..machine.cpus import TARGETS
from ..machine.host import host
from ..machine.targets import resolve_target
from ..passes.machine.encodings import ENCODINGS
from ..passes.machine.formats import FORMATS
from ..runtime.explain import spell_bytes


def describe_machine() -> str:
    machine, target = host(), resolve_target("host", None)
    caches = [f"L{level} {spell_bytes(size)}" for level, size in machine.caches.items()]
    versions = [f"{name} {metadata.version(name)}" for name in ("torch-mlir", "llvmlite", "numpy")]
    pairs = {dtype: (dtype, dtype) for dtype in FLOATS} | {"int8": ("u8", "s8", "u8"), "int4 x int8": ("s8", "u4")}
    instructions = (
        (name, target.instruction_for(FORMATS[lhs], *map(ENCODINGS.__getitem__, rhs)))
        for name, (lhs, *rhs) in pairs.items()
    )
    rows = {
        "gemmc": f"{__version__} ({', '.join(versions)})",
        "CPU": machine.model,
        "caches": ", ".join(caches) or "not reported, so the smallest are assumed",
        "threads": str(target.threads),
        "target": f"host: {', '.join(target.features)}",
        "instructions": ", ".join(f"{dtype} by {record.name}" for dtype, record in instructions if record),
        "also runs": ", ".join(name for name, features in TARGETS.items() if machine.features.issuperset(features)),
    }
    return "\n".join(f"{label:14}{text}" for label, text in rows.items())
