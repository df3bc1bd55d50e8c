"""What the methods share that store a weight's parameters beside it, under names that start with the weight's."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from ..passes.core.errors import Error
from .contents import Entry, refusing

FLOATS = "float16", "bfloat16", "float32"

_FOR_ACTIVATIONS = re.compile(
    r"(\.|^)((input|output|[qkv]|kv|prob)_(scale|zero_point)|input_scale_ub|(\w+_)?activation_scale)$"
)


def is_for_activations(name: str) -> bool:
    """Whether a tensor holds the calibration with which another runtime rounds activations or its cache."""
    return bool(_FOR_ACTIVATIONS.search(name))


def with_parts_joined(
    entries: dict[str, Entry],
    folder: Path,
    weights: Iterable[str],
    suffixes: Collection[str],
    join: Callable[[dict[str, Entry]], Entry],
) -> dict[str, Entry]:
    """Replaces each weight's parts by what `join` makes of them. It gets them by their suffixes.

    Any other tensor that extends a weight's name is refused, since it changes what the layer computes.
    """
    joined, names = dict(entries), sorted(entries)
    for weight in dict.fromkeys(weights):
        parts = {suffix: joined.pop(weight + suffix) for suffix in suffixes if weight + suffix in joined}
        with refusing(f"{weight!r:.200} in {folder} cannot be read"):
            for name in names[bisect_left(names, weight) : bisect_left(names, weight + "`")]:  # "`" follows "_"
                suffix = name.removeprefix(weight)
                if suffix[:1] in "._" and suffix not in (*parts, "_bias") and not is_for_activations(name):
                    raise Error(f"the layer also has {name!r:.200}, which is no part of its format")
            joined[weight] = join(parts)
    return joined


def named_with(suffix: str, names: Iterable[str]) -> list[str]:
    """Returns the names that have the suffix, less it."""
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def part_of(parts: dict[str, Entry], suffix: str, kinds: Collection[str], least_rank: int = 0) -> Entry:
    """Returns a part that the weight must have, with one of those dtypes."""
    what = f"its {suffix[1:] or 'tensor of codes'}"
    if (entry := parts.get(suffix)) is None:
        raise Error(f"{what} is missing")
    if entry.kind not in kinds:
        raise Error(f"{what} is {entry.kind}, not {' or '.join(kinds)}")
    if len(entry.shape) < least_rank or 0 in entry.shape:
        raise Error(f"{what} is empty, or has too few axes")
    return entry
