"""Finds a model's files, and has Transformers load them through gemmc's quantizer."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from ...files import open_weights
from ...files.contents import read_json
from ...files.locations import HUB_OPTIONS, locate
from ...files.saved import saved_weights
from ...files.weight_files import NoSafetensors
from ...passes.core.errors import Error
from ...process.progress import is_shown
from ...weights.precision import Precision
from . import checkpoints
from .checkpoints import Checkpoint
from .description import Description
from .leftovers import MissingHead, require_exact_fit
from .quantizer import Config
from .summary import NOTES

# A configuration may name kernels on the hub, which would be downloaded and run.
_DEFAULTS = {"attn_implementation": None, "experts_implementation": None, "use_kernels": False}
_REFUSED = {
    "trust_remote_code": "runs no code from a model's files",
    "quantization_config": "takes `weights` and `activations` instead",
    "state_dict": "reads files",
    "config": "takes settings one by one, as in num_labels=3",
}


class Request(NamedTuple):
    """`from_pretrained`'s arguments."""

    scheme: Precision
    skip: list[str]
    dtype: Any
    model_class: Any
    gguf_file: str | None
    options: dict[str, Any]

    @property
    def place(self) -> dict[str, Any]:
        """The options that say where the files are."""
        return {key: self.options[key] for key in ("subfolder", *HUB_OPTIONS) if self.options.get(key) is not None}


def open_model(name: Any, request: Request) -> Any:
    checkpoints.require_class(request.model_class)
    for key, reason in _REFUSED.items():
        if request.options.get(key):
            raise Error(f"from_pretrained has no {key}, and {reason}; or load the model yourself and call optimize")
    adapter = None if request.gguf_file else _file_in(name, ADAPTER_CONFIG_NAME, request)
    model = _without_adapter(*_base_of(name, adapter, request)) if adapter else _without_adapter(name, request)
    if adapter:
        with _their_errors(name), _progress_on_a_terminal():
            model.load_adapter(str(name), adapter_kwargs=request.place)
    return model


def _base_of(name: Any, adapter: Path, request: Request) -> tuple[Any, Request]:
    """Returns the base model of a PEFT adapter: the one that lies beside it, or else the one that it names."""
    if _file_in(name, CONFIG_NAME, request):
        return name, request
    options = {key: value for key, value in request.options.items() if key not in ("subfolder", "revision")}
    return read_json(adapter).get("base_model_name_or_path"), request._replace(options=options)


def _find(name: Any, request: Request) -> Checkpoint:
    """Finds and opens a checkpoint. It leaves PyTorch's own format, and variants, for Transformers to read."""
    try:
        if request.options.get("variant"):
            raise NoSafetensors(f"{name} has no {CONFIG_NAME}")
        path = locate(name, request.gguf_file, **request.place)
        return checkpoints.open_checkpoint(path, open_weights(path))
    except NoSafetensors:
        if not (settings := _file_in(name, CONFIG_NAME, request)):
            raise
    return checkpoints.open_checkpoint(settings.parent, None)


def _without_adapter(name: Any, request: Request) -> Any:
    checkpoint = _find(name, request)
    try:
        model = _load(name, checkpoint, request)
    except MissingHead as error:
        if request.model_class:
            raise
        model = _load(name, checkpoint, request._replace(model_class=transformers.AutoModel))
        warnings.warn(f"{str(error).partition(';')[0]}, so it is opened as {type(model).__name__}", stacklevel=4)
    model.name_or_path = model.config.name_or_path = str(name)
    return model


def _file_in(name: Any, file: str, request: Request) -> Path | None:
    """Returns a file of the model, or None if either is missing.

    `locate` has the better message for a missing model.
    """
    if not isinstance(name, str | os.PathLike) or os.path.isfile(path := os.path.expanduser(name)):
        return None
    with suppress(OSError, ValueError):
        return Path(found) if (found := cached_file(path, file, **request.place)) else None
    return None


def _load(name: Any, checkpoint: Checkpoint, request: Request) -> Any:
    source, settings, saved, file, notes = checkpoint
    kind = checkpoints.class_for(settings, request.model_class, source)
    options = _DEFAULTS | {
        key: each for key, each in request.options.items() if key not in request.place and each is not None
    }
    config, rest = checkpoints.configuration(kind, settings, source, **options, return_unused_kwargs=True)
    has_parts = bool(file and saved_weights(file))
    has_codes = has_parts or any(each.is_quantized for each in (file._entries.values() if file else ()))
    description = (saved or Description()).overridden(request.scheme.formats if has_parts else request.scheme)
    Precision.checked(description.usual.weights, description.usual.activations, None, has_codes)
    peek = checkpoints.peek_into(file, kind.base_model_prefix) if file else None
    if file:
        description.scaled_activations = checkpoints.scaled_activations(file, kind.base_model_prefix)
        rest["state_dict"] = checkpoints.state_dict(file, bool(saved))
    if kind.can_generate():
        rest.setdefault("generation_config", checkpoints.generation_config(checkpoint))
    with _their_errors(name), _progress_on_a_terminal():
        model, found = kind.from_pretrained(
            None if file else name,
            **rest | ({} if file else request.place) | {"ignore_mismatched_sizes": True, "output_loading_info": True},
            config=config,
            dtype=request.dtype or rest.get("torch_dtype") or ("auto" if saved else torch.float32),
            quantization_config=Config(description, request.skip, has_parts or bool(saved), finishes=False, peek=peek),
        )
    require_exact_fit(model, found, file, file._path if file else source.parent, bool(request.model_class))
    model.hf_quantizer.finish(model)
    setattr(model, NOTES, notes)
    return model


@contextmanager
def _their_errors(name: Any) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:  # a model's class raises anything
        raise Error(f"Transformers cannot load {name}: {' '.join(str(error).split()):.400}") from error


@contextmanager
def _progress_on_a_terminal() -> Iterator[None]:
    """Hides Transformers' progress bars whenever gemmc's are hidden, since it would draw them into a log too."""
    if is_shown():
        yield
        return
    earlier = transformers.logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(earlier)
