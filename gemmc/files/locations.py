"""Where a model's files are, and the JSON that describes them."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ..passes.support.errors import Error
from .contents import refusing

_SUFFIXES = ".safetensors", ".gguf", ".onnx"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILES = ["model*.safetensors", "gptq_model*.safetensors", "model.safetensors.index.json"]
_HUB_FILES += ["config.json", "generation_config.json", "quantize_config.json", "quant_config.json"]


def locate(model: Any, file: str | None = None, revision: str | None = None) -> Path:
    """A file or a folder, downloaded if `model` is a name on the hub. `file` picks one from a folder or the hub."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise Error(f"a model is a path or a name on the Hugging Face hub, not {model!r:.60}")
    path = Path(os.path.expanduser(model))
    if not os.path.exists(path):
        if not isinstance(model, str) or not _HUB_NAME.fullmatch(model) or path.suffix in _SUFFIXES:
            raise Error(f"{str(model)!r:.200} is not a file or folder that exists, or a model's name")
        path = _download(model, _HUB_FILES if file is None else _with_other_parts(file), revision)
    if file is not None and not os.path.isfile(path := path / file):
        raise Error(f"{model} has no file {file!r:.200}")
    if not path.is_file() and not path.is_dir():
        raise Error(f"{path} is neither a regular file nor a folder")
    return path


def beside(naming: Path, name: Any) -> Path:
    """The file that another one names, which must not lead out of that one's folder."""
    path = naming.parent / name
    # In the hub's cache both are links, into one folder of blobs.
    folders = naming.parent.resolve(), naming.resolve().parent
    if Path(name).is_absolute() or ".." in Path(name).parts or not any(map(path.resolve().is_relative_to, folders)):
        raise Error(f"it names {name!r:.200}, which leads outside the model's folder")
    if not path.is_file():
        raise Error(f"it names {name!r:.200}, which is missing")
    return path


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    with refusing(f"{path} is not a JSON object"):
        found = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(found, dict):
            raise Error(f"it holds a {type(found).__name__}")
    return found


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _with_other_parts(file: str) -> list[str]:
    return [re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-*\1", file)]


def _download(name: str, files: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise Error(f"{name!r} is not a file here, and cannot be fetched from the Hugging Face hub: {reason}") from None
