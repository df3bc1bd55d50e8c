"""The text of `layer.explain()`, from the remarks that the passes left."""

from collections import Counter

from ..passes.core.remarks import Remark
from ..passes.core.signature import Signature
from ..passes.machine.target import Target
from .arguments import size_of
from .program import Loaded

_TOPICS = (
    "windows",
    "grouped",
    "scheme",
    "instruction",
    "instance",
    "decoding",
    "threads",
    "caches",
    "registers",
    "fused",
    "tuning",
    "unfused",
)
_EXAMPLE_SIZES = (1, 256)


def explain(layer: Signature, remarks: list[Remark], executable: Loaded) -> str:
    held = sum(size_of(each, {}) for each in layer.with_role("constant"))
    lines = [*executable.describe_target(), *describe_gemms(remarks), "memory"]
    lines += rows("constants", [f"{spell_bytes(held)}, packed once"])
    lines += rows("workspace", _workspace(layer, executable)) + rows("code", [spell_bytes(executable.code_bytes)])
    return "\n".join(lines)


def describe_target(target: Target) -> list[str]:
    weights, of_rows, square, tiles = map(spell_bytes, target.budgets)
    budgets = f"budgets of {weights} for weights, {of_rows} for rows, {square} for a square block"
    lines = [f"target {target.name}", *rows("features", [", ".join(target.features)])]
    if target.emulated:
        lines += rows("emulated", [f"{', '.join(target.emulated)}: by plain code, so its speed means nothing"])
    lines += rows("threads", [f"at most {target.threads}"])
    return lines + rows("cache", [budgets + f", {tiles} for weights on tiles" * ("tdpbf16ps" in target.instructions)])


def describe_gemms(remarks: list[Remark]) -> list[str]:
    """Lists every remark under its GEMM, or as outside them, and then by topic."""
    # The GEMMs come in the order of their shapes, and topics that are not in `_TOPICS` follow those that are.
    found: dict[int | None, dict[str, list[str]]] = {each.gemm: {} for each in remarks if each.topic == "shape"}
    for gemm, topic, text in remarks:
        texts = found.setdefault(gemm, {}).setdefault(topic, [])
        if topic == "unfused" or text not in texts:  # a nest with K whole and one with K sliced can say the same
            texts.append(text)
    lines = []
    for gemm, topics in sorted(found.items(), key=lambda item: item[0] is None):
        shapes = "" if gemm is None else "; ".join(topics.pop("shape", ()))
        lines.append("outside the GEMMs" if gemm is None else f"GEMM {gemm}" + f": {shapes}" * bool(shapes))
        for topic in dict.fromkeys((*_TOPICS, *topics)):
            counted = (text + f" ({count} times)" * (count > 1) for text, count in Counter(topics.get(topic)).items())
            texts = [line for text in counted for line in text.splitlines() or [""]]
            lines += rows("kernels" if topic == "unfused" else topic, texts)
    return lines


def rows(label: str, texts: list[str]) -> list[str]:
    return [f"  {'' if number else label:{max(12, len(label))}} {text}" for number, text in enumerate(texts)]


def _workspace(layer: Signature, executable: Loaded) -> list[str]:
    if not executable.knows_workspace:
        return [f"not known, since {executable.refusal}"]
    names = list(layer.sizes)
    if not names:
        return [spell_bytes(executable.workspace_bytes([]))]
    examples = (layer.at_least(dict.fromkeys(names, 1) | {names[0]: size}) for size in _EXAMPLE_SIZES)
    return [
        f"{spell_bytes(executable.workspace_bytes(list(sizes.values())))} at "
        + ", ".join(f"{name} = {size}" for name, size in sizes.items())
        for sizes in examples
    ]


def spell_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"
