"""A model's files as Transformers' loader takes them: a configuration, and tensors that are read when they are due."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from ...files.contents import ModelWeights, read_json, refusing
from ...files.layer_parts import is_for_activations
from ...files.locations import folder_of
from ...files.packed_layers import quantization_settings
from ...files.saved import saved_weights
from ...passes.core.errors import Error
from ...weights.quantized import QuantizedWeight
from ..parameter import of_file
from ..tensors import sharing
from .description import METHOD, Description
from .heads import Peek

_FLOATS = "float64", "float32", "float16", "bfloat16"
_NOT_ROUNDED = "The files' quantization of activations is not applied: they are floats, or as `activations` says."


class Checkpoint(NamedTuple):
    source: Path  # of the settings
    settings: dict[str, Any]  # of config.json, less its quantization
    description: Description | None  # if gemmc saved it
    file: ModelWeights | None  # None for a format that only Transformers reads
    notes: tuple[str, ...] = ()  # for `report`: where the model is not held or run as its files say


def open_checkpoint(path: Path, file: ModelWeights | None) -> Checkpoint:
    if path.suffix.lower() == ".onnx" and path.is_file():
        raise Error(f"{path} is an ONNX graph, not a Transformers model; gemmc.load_weights reads its weights")
    if file is not None and path.suffix.lower() == ".gguf" and path.is_file():
        from . import gguf_models, gguf_tensors

        with refusing(f"{path} cannot be made a Transformers model"):
            kind = class_for(settings := gguf_models.configuration(file), None, path)
            with refusing("its sizes make no model", Exception), torch.device("meta"):
                model = kind(configuration(kind, settings, path))
            tensors = ModelWeights(path, gguf_tensors.renamed(file, model))
            return Checkpoint(path, settings, None, tensors, _widenings(file))
    source = folder_of(path) / "config.json"
    if not (settings := read_json(source)):
        raise Error(f"{source} is missing or empty, and from_pretrained needs it to know the architecture")
    quantization = quantization_settings(source.parent)
    for each in settings, settings.get("text_config"):
        if isinstance(each, dict):
            each.pop("quantization_config", None)
            each.pop("compression_config", None)
    if (method := quantization.get("quant_method")) == METHOD:
        return Checkpoint(source, settings, Description.from_settings(quantization), file)
    if quantization and not any(entry.is_quantized for entry in (file._entries.values() if file else ())):
        raise Error(f"{source} says that it is quantized by {method!r:.60}, but it has no layer that gemmc reads")
    if file is None or not _rounds_activations(quantization):
        return Checkpoint(source, settings, None, file)
    entries = {name: entry for name, entry in file._entries.items() if not is_for_activations(name)}
    return Checkpoint(source, settings, None, ModelWeights(path, entries), (_NOT_ROUNDED,))


def _widenings(file: ModelWeights) -> tuple[str, ...]:
    """Says which types of tensor take more bits than they do in the file."""
    names = defaultdict(list)
    for name, entry in file._entries.items():
        names[entry.widened].append(name)
    return tuple(
        f"Widened, with the same values, {how}: {first}{f' and {len(others)} more' * bool(others)}."
        for how, (first, *others) in names.items()
        if how
    )


def _rounds_activations(quantization: dict[str, Any]) -> bool:
    """Whether the files ask for quantized activations or a quantized cache."""
    if (method := quantization.get("quant_method")) != "compressed-tensors":
        return method == "fp8"
    groups = quantization["config_groups"].values()
    return "kv_cache_scheme" in quantization or any(
        group.get("input_activations") or group.get("output_activations") for group in groups
    )


def class_for(settings: dict[str, Any], chosen: Any, source: Path) -> Any:
    """Returns the model's class. `chosen` is one, an auto class such as `AutoModel`, or None for the configured one."""
    named = settings.get("architectures")
    with refusing(f"{source} does not describe a model that can be built", Exception):
        if chosen is None and named:
            kind = getattr(transformers, named[0], None) if isinstance(named, list) else None
            if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
                raise Error(
                    f"its architectures, {named!r:.80}, must name a class in Transformers; no other code is run"
                )
            return kind
        if not issubclass(chosen := chosen or transformers.AutoModel, _BaseAutoModelClass):
            return chosen
        if (name := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise Error(f"its model_type, {name!r:.80}, is not one of Transformers'; no other code is run")
        if (kinds := chosen._model_mapping.get(transformers.CONFIG_MAPPING[name], None)) is None:
            raise Error(f"{chosen.__name__} has no class for its model_type, {name!r:.80}")
        kinds = kinds if isinstance(kinds, tuple | list) else [kinds]
        return next((each for each in kinds if each.__name__ in (named or ())), kinds[0])


def require_class(chosen: Any) -> None:
    if chosen is not None and not {transformers.PreTrainedModel, _BaseAutoModelClass} & {
        *getattr(chosen, "__mro__", ())
    }:
        raise Error(f"model_class must be a class of Transformers, such as AutoModel, not {chosen!r:.60}")


def configuration(kind: Any, settings: dict[str, Any], source: Path, **overrides: Any) -> Any:
    """Builds a model class's configuration from its settings.

    With `return_unused_kwargs`, the overrides that are not settings come back beside it.
    """
    own = kind.config_class
    if own.base_config_key in settings and settings.get("model_type") != own.model_type:  # a part of a larger model
        settings = settings[own.base_config_key]
    with refusing(f"{source} does not describe a model that can be built", Exception):  # a class raises anything
        return own.from_dict(own._decode_special_floats(settings), **overrides)


def generation_config(checkpoint: Checkpoint) -> Any:
    path, kind = checkpoint.source.with_name("generation_config.json"), transformers.GenerationConfig
    with refusing(f"{path} is not a generation configuration"):
        own = read_json(path) if checkpoint.source.suffix == ".json" else {}
        return kind.from_dict(own) if own else kind.from_model_config(dict(checkpoint.settings))


def scaled_activations(file: ModelWeights, prefix: str) -> dict[str, int]:
    """Returns the widths of the modules that AWQ gave scales, by name. `prefix` is the base model's."""
    vectors = {name: entry.shape for name, entry in file._entries.items() if name.endswith(".scales")}
    names = {name: name.removesuffix(".scales").removeprefix(f"{prefix}.") for name in vectors}
    return {names[name]: shape[0] for name, shape in vectors.items() if len(shape) == 1}


def peek_into(file: ModelWeights, prefix: str) -> Peek:
    """Returns a function that reads floats ahead of their turn. `prefix` is the base model's, which a file may lack."""

    def peek(key: str) -> torch.Tensor | None:
        stored = next((file[name] for name in (key, key.removeprefix(f"{prefix}.")) if name in file._entries), None)
        return sharing(stored.astype(np.float32)) if isinstance(stored, np.ndarray) else None

    return peek


def state_dict(file: ModelWeights, is_described: bool) -> dict[str, Any]:
    """Returns a state dict whose tensors are read when the loader asks for them.

    A folder of format 1 has no description, and no placeholders either. Empty ones can be joined or split.
    """
    placeholders = {name: torch.empty(0, dtype=torch.uint8) for name in ([] if is_described else saved_weights(file))}
    return placeholders | {name: _Unread(file, name) for name in file}


class _Unread:
    """A tensor not yet read. It acts as a safetensors slice, which the loader indexes with `...` and then casts."""

    def __init__(self, file: ModelWeights, name: str) -> None:
        self._file, self._name = file, name
        self.dtype = getattr(torch, file._entries[name].kind, torch.float32)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, _: object) -> "_Unread":
        return self

    def to(self, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
        stored = self._file._borrowed(self._name)
        if isinstance(stored, QuantizedWeight):
            return of_file(stored, dtype or self.dtype)
        if self._name.endswith("weight") and stored.ndim < 6 and stored.dtype.name not in _FLOATS:
            what = f"{self._name} in {self._file._path} is {stored.dtype.name}"
            raise Error(f"{what}; from_pretrained takes floats of 16 bits or more, and codes with their scales")
        # A copy, in PyTorch's own memory, is one that `stamps.py` can watch.
        return sharing(np.asarray(stored)).to(dtype=dtype, copy=True)
