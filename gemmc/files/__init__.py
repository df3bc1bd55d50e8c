"""`gemmc.load_weights`. Each format has a module, imported with its library when a file needs it."""

import os
from importlib import import_module
from pathlib import Path

from ..passes.core.errors import Error
from .contents import ModelWeights
from .locations import locate
from .saved import with_codes_joined

_READERS = {".gguf": "gguf", ".onnx": "onnx"}


def load_weights(path: str | os.PathLike[str]) -> ModelWeights:
    """A read-only mapping from a tensor's name to an array or a `QuantizedWeight`, which is read when it is asked for.

    `path` is a .safetensors, .gguf or .onnx file, a folder of safetensors, or a model's name on the Hugging Face hub.
    """
    return with_codes_joined(open_weights(locate(path)))


def open_weights(path: Path) -> ModelWeights:
    format = "safetensors" if path.is_dir() else _READERS.get(path.suffix.lower(), "safetensors")
    if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt", ".pkl") and path.is_file():
        raise Error(f"{path} is named as a pickle, which gemmc never opens; it reads .safetensors, .gguf and .onnx")
    try:
        reader = import_module(f"{__name__}.{format}")
    except ModuleNotFoundError as error:
        raise Error(f"reading {path} needs the package {error.name}; pip install 'gemmc[files]'") from None
    return reader.read(path)
