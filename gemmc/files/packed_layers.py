"""Finds the GPTQ and AWQ layers among safetensors: a `qweight`, with `qzeros`, `scales` and perhaps `g_idx`."""

from pathlib import Path
from typing import Any

from ..passes.support.errors import Error
from .awq import awq_layer
from .contents import Entry, read_json, refusing
from .gptq import gptq_layer

_PARTS = "qweight", "qzeros", "scales", "g_idx"
_METHODS = {"gptq": gptq_layer, "awq": awq_layer}


def with_layers_joined(entries: dict[str, Entry], folder: Path) -> dict[str, Entry]:
    """Each such layer's parts are replaced by its `weight`."""
    prefixes = [name.removesuffix("qweight") for name in entries if name.rpartition(".")[2] == "qweight"]
    joined, settings = dict(entries), _settings(folder) if prefixes else {}
    for prefix in prefixes:
        parts = {part: joined.pop(prefix + part) for part in _PARTS if prefix + part in joined}
        with refusing(f"{prefix + 'qweight'!r:.200} in {folder} cannot be read"):
            if prefix + "weight" in joined:
                raise Error("the layer has a plain weight too")
            joined[prefix + "weight"] = _layer(parts, settings)
    return joined


def _layer(parts: dict[str, Entry], settings: dict[str, Any]) -> Entry:
    method = str(settings.get("quant_method") or "").lower()
    if method and method not in _METHODS:
        raise Error(f"its quant_method is {method!r:.60}; gemmc reads gptq and awq")
    for part in _PARTS[:3]:
        if part not in parts or len(parts[part].shape) != 2 or 0 in parts[part].shape:
            raise Error(f"the layer needs a matrix named {part}")
        if parts[part].kind not in (("float16", "bfloat16", "float32") if part == "scales" else ("int32", "uint32")):
            raise Error(f"its {part} is {parts[part].kind}; codes must be packed in int32, and scales be floats")
    # Older configurations name no method. GPTQ packs along K, which leaves a column for each channel.
    is_by_channel = parts["qweight"].shape[1] == parts["scales"].shape[1]
    return _METHODS[method or ("gptq" if is_by_channel and "w_bit" not in settings else "awq")](parts, settings)


def _settings(folder: Path) -> dict[str, Any]:
    """From Transformers' configuration, and from the quantizers' own."""
    settings = read_json(folder / "config.json").get("quantization_config") or {}
    if not isinstance(settings, dict):
        raise Error(f"quantization_config in {folder / 'config.json'} is not a JSON object")
    for name in "quantize_config.json", "quant_config.json":
        theirs = read_json(folder / name)
        for key in theirs.keys() & settings.keys() & {"checkpoint_format", "format", "version", "group_size"}:
            if str(theirs[key]).lower() != str(settings[key]).lower():
                raise Error(f"{folder / name} has {key} {theirs[key]!r:.60}, but config.json {settings[key]!r:.60}")
        settings = theirs | settings
    return settings
