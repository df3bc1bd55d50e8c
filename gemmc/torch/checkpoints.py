"""A model's files as a Transformers model that has no weights yet, and tensors under the names of its parameters."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..files.contents import Entry, ModelWeights, read_json, refusing
from ..files.locations import folder_of
from ..passes.support.errors import Error
from ..weights import QuantizedWeight
from .filling import sharing
from .state import load_quantized, quantized_keys

_RULES = WeightRenaming, WeightConverter


def open_checkpoint(file: ModelWeights, dtype: torch.dtype) -> tuple[Any, ModelWeights]:
    path = file._path
    if path.suffix.lower() == ".onnx" and path.is_file():
        raise Error(f"{path} is an ONNX graph, not a Transformers model; gemmc.load_weights reads its weights")
    if path.suffix.lower() == ".gguf" and path.is_file():
        from . import gguf_models

        with refusing(f"{path} cannot be made a Transformers model"):
            model = _empty_model(gguf_models.configuration(file), dtype, path)
            return model, ModelWeights(path, gguf_models.renamed(file, model))

    described, for_generation = (folder_of(path) / f"{name}.json" for name in ("config", "generation_config"))
    if not (settings := read_json(described)):
        raise Error(f"{described} is missing or empty, and from_pretrained needs it to know the architecture")
    quantization = settings.pop("quantization_config", None)
    if quantization and not any(entry.is_quantized for entry in file._entries.values()):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
        raise Error(f"{described} says that it is quantized by {method!r:.60}, but it has no GPTQ or AWQ layer")
    model = _empty_model(settings, dtype, described)
    if model.can_generate():
        with refusing(f"{for_generation} is not a generation configuration"):
            own, kind = read_json(for_generation), transformers.GenerationConfig
            model.generation_config = kind.from_dict(own) if own else kind.from_model_config(settings)
    return model, ModelWeights(path, _renamed(_with_saved_codes_joined(file), model, path))


def _empty_model(settings: dict[str, Any], dtype: torch.dtype, source: Path) -> Any:
    """Its parameters are on the meta device. Its buffers, such as rotary frequencies, are computed as usual."""
    named = settings.get("architectures")
    name = named[0] if isinstance(named, list) and named else None
    with refusing(
        f"{source} does not describe a model that can be built", Exception
    ):  # a model's class raises anything
        kind: Any = getattr(transformers, name, None) if isinstance(name, str) else None
        if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
            raise Error(f"its architectures, {named!r:.80}, must name a class in Transformers; no other code is run")
        config = kind.config_class.from_dict(kind.config_class._decode_special_floats(settings))
        with init_empty_weights(include_buffers=False):
            # A configuration may name kernels on the hub, which would be downloaded and run.
            model = kind._from_config(config, dtype=dtype, attn_implementation=None, experts_implementation=None)
        model.tie_weights()
    return model


def _with_saved_codes_joined(file: ModelWeights) -> dict[str, Entry]:
    """Those that `save_pretrained` wrote for a converted model."""
    entries = dict(file._entries)
    for weight in [name.removesuffix("_codes") for name in entries if re.search(r"\.weight\w*_codes$", name)]:
        parts = {key: entries.pop(key) for key in quantized_keys(weight) if key in entries}

        def read(parts: dict[str, Entry] = parts, weight: str = weight) -> QuantizedWeight:
            return load_quantized({key: sharing(entry.read()) for key, entry in parts.items()}, weight)

        entries[weight] = Entry((), "codes", read, is_quantized=True)
    return entries


def _renamed(entries: dict[str, Entry], model: Any, path: Path) -> dict[str, Entry]:
    """By Transformers' own rules, which know older names, and add or remove the base model's prefix."""
    rules, state, renamed = get_model_conversion_mapping(model), model.state_dict(), {}
    renamings, converters = ([rule for rule in rules if isinstance(rule, kind)] for kind in _RULES)
    for stored, entry in entries.items():
        name, converter = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        if name not in state and stored in state:
            name, converter = stored, None
        if converter is not None and name in state:
            raise Error(
                f"Transformers joins or splits {stored!r:.200} as it loads {path}, which from_pretrained cannot; "
                "load the model with Transformers, and give it to gemmc.torch.optimize"
            )
        renamed[name] = entry
    return renamed
