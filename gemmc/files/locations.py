"""Where a model's files are."""

import os
import re
from pathlib import Path
from typing import Any

from ..passes.support.errors import Error

_SUFFIXES = ".safetensors", ".gguf", ".onnx"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(model: Any, file: str | None = None, revision: str | None = None) -> Path:
    """A file or a folder, downloaded if `model` is a name on the hub. `file` picks one from a folder or the hub."""
    if not isinstance(model, str | os.PathLike) or model == "":
        raise Error(f"a model is a path or a name on the Hugging Face hub, not {model!r:.60}")
    path = Path(os.path.expanduser(model))
    if not os.path.exists(path):
        if not isinstance(model, str) or not _HUB_NAME.fullmatch(model) or path.suffix in _SUFFIXES:
            raise Error(f"{str(model)!r:.200} is not a file or folder that exists, or a model's name")
        from .hub import download

        path = download(model, file, revision)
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


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent
