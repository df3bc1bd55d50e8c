"""`gemmc.load_weights`. Each format has a module, imported with its library when a file needs it."""

import os
from collections.abc import Callable
from pathlib import Path

from ..passes.core.errors import Error
from .contents import ModelWeights
from .locations import locate
from .saved import with_codes_joined


def load_weights(path: str | os.PathLike[str]) -> ModelWeights:
    """Opens a model's weights as a read-only mapping from a tensor's name to an array or a `QuantizedWeight`.

    `path` is a .safetensors, .gguf or .onnx file, a folder of safetensors, or a model's name on the Hugging Face hub.
    """
    return with_codes_joined(open_weights(locate(path)))


def open_weights(path: Path) -> ModelWeights:
    if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt", ".pkl") and path.is_file():
        raise Error(f"{path} is named as a pickle, which gemmc never opens; it reads .safetensors, .gguf and .onnx")
    try:
        read = _reader_for("" if path.is_dir() else path.suffix.lower())
    except ModuleNotFoundError as error:
        raise Error(f"reading {path} needs the package {error.name}; pip install 'gemmc[files]'") from None
    return read(path)


def _reader_for(suffix: str) -> Callable[[Path], ModelWeights]:
    if suffix == ".gguf":
        from .gguf import read
    elif suffix == ".onnx":
        from .onnx import read
    else:
        from .safetensors import read
    return read
