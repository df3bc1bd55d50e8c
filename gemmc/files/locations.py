"""Where a model's files are."""

import os
import re
from pathlib import Path
from typing import Any

from ..passes.core.errors import Error

_SUFFIXES = ".safetensors", ".gguf", ".onnx"
HUB_OPTIONS = "token", "cache_dir", "local_files_only", "force_download", "revision"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(model: Any, file: str | None = None, *, subfolder: str = "", **hub_options: Any) -> Path:
    """Returns a file or a folder, downloaded if `model` is a name on the hub.

    `subfolder` and then `file` pick from a folder or the hub. `hub_options` are those of `hf_hub_download`.
    """
    if not isinstance(model, str | os.PathLike) or model == "":
        raise Error(f"a model is a path or a name on the Hugging Face hub, not {model!r:.60}")
    if unknown := hub_options.keys() - HUB_OPTIONS:
        raise Error(f"{min(unknown)} is not an option; those for the hub are {', '.join(HUB_OPTIONS)}")
    for name in subfolder, file:
        if not isinstance(name, str | os.PathLike | None):
            raise Error(f"a subfolder or a file is given by its name, not as {name!r:.60}")
    path, inner = Path(os.path.expanduser(model)), Path(subfolder or "")
    if not os.path.exists(path):
        if not isinstance(model, str) or not _HUB_NAME.fullmatch(model) or path.suffix in _SUFFIXES:
            raise Error(f"{str(model)!r:.200} is not a file or folder that exists, or a model's name")
        from .hub import download

        path = download(model, file, inner, **hub_options)
    if subfolder and not os.path.isdir(path := path / inner):
        raise Error(f"{model} has no subfolder {subfolder!r:.200}")
    if file is not None and not os.path.isfile(path := path / file):
        raise Error(f"{model} has no file {file!r:.200}")
    if not path.is_file() and not path.is_dir():
        raise Error(f"{path} is neither a regular file nor a folder")
    return path


def beside(naming: Path, name: Any) -> Path:
    """Returns the path of a file that `naming` names. It must exist, and lie within the folder of `naming`."""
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
