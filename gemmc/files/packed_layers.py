"""Finds the GPTQ and AWQ layers among safetensors: a `qweight`, with `qzeros`, `scales` and perhaps `g_idx`."""

from bisect import bisect_left
from pathlib import Path
from typing import Any

from ..passes.core.errors import Error
from .awq import awq_layer
from .contents import Entry, refusing
from .gptq import gptq_layer
from .quantization_config import layer_settings, quantization_settings, require_understood

__all__ = ["quantization_settings", "with_layers_joined"]

_PARTS = "qweight", "qzeros", "scales", "g_idx"
_METHODS = {"gptq": gptq_layer, "awq": awq_layer}


def with_layers_joined(entries: dict[str, Entry], folder: Path) -> dict[str, Entry]:
    """Replaces each GPTQ or AWQ layer's tensors by one `weight`, and refuses any such tensor that is left over."""
    if not any(_is_part(name, entry) for name, entry in entries.items()):
        return entries
    method = (settings := quantization_settings(folder)).get("quant_method")
    is_packed = any(name.rpartition(".")[2] in ("qweight", "qzeros") for name in entries)
    if method == "gemmc" or not (is_packed or method in _METHODS):
        return entries
    with refusing(f"the quantized layers in {folder} cannot be read"):
        if method and method not in _METHODS:
            raise Error(f"its quant_method is {method!r:.60}; gemmc reads gptq and awq")
        require_understood(settings)
    joined, names, choices = dict(entries), sorted(entries), layer_settings(settings)
    for prefix in (name.removesuffix("qweight") for name in entries if name.rpartition(".")[2] == "qweight"):
        parts = {part: joined.pop(prefix + part) for part in _PARTS if prefix + part in joined}
        with refusing(f"{prefix + 'qweight'!r:.200} in {folder} cannot be read"):
            _require_nothing_else(prefix, names)
            joined[prefix + "weight"] = _layer(parts, settings, choices)
    if orphan := next((name for name, entry in joined.items() if _is_part(name, entry)), None):
        raise Error(f"{orphan!r:.200} in {folder} is a part of a quantized layer whose qweight is missing")
    return joined


def _is_part(name: str, entry: Entry) -> bool:
    """Whether a tensor is part of a packed layer. A vector of scales is not: AWQ divides an activation by it."""
    last = name.rpartition(".")[2]
    return last in _PARTS and (last != "scales" or len(entry.shape) == 2)


def _require_nothing_else(prefix: str, sorted_names: list[str]) -> None:
    """Refuses any other tensor under a layer's name, such as an adapter's, since it changes what the layer computes."""
    end = bisect_left(sorted_names, prefix[:-1] + "/") if prefix else len(sorted_names)  # "/" follows "."
    for name in sorted_names[bisect_left(sorted_names, prefix) : end]:
        if (part := name.removeprefix(prefix)) == "weight":
            raise Error("the layer has a plain weight too")
        if part not in (*_PARTS, "bias") and (prefix or "." not in part):
            raise Error(f"the layer also has {name!r:.200}, which is no part of GPTQ or AWQ")


def _layer(parts: dict[str, Entry], settings: dict[str, Any], choices: list[dict[str, Any]]) -> Entry:
    for part in _PARTS[:3]:
        if part not in parts or len(parts[part].shape) != 2 or 0 in parts[part].shape:
            raise Error(f"the layer needs a matrix named {part}")
        if parts[part].kind not in (("float16", "bfloat16", "float32") if part == "scales" else ("int32", "uint32")):
            raise Error(f"its {part} is {parts[part].kind}; codes must be packed in int32, and scales be floats")
    # GPTQ packs along K, which leaves a column for each channel.
    by_shapes = "gptq" if parts["qweight"].shape[1] == parts["scales"].shape[1] else "awq"
    return _METHODS[settings.get("quant_method") or by_shapes](parts, settings, choices)
