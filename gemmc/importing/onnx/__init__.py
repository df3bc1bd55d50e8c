"""`gemmc.from_onnx`. `models.py` brings a model to one form, and `walk.py` applies the table of ops to its nodes."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...files.contents import refusing
from ...graph.graph import Graph
from ...passes.core.errors import Error
from ...weights.precision import Precision, checked_patterns
from .remembering import Imported, remembered


def from_onnx(
    path_or_model: str | os.PathLike[str] | Any,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
) -> Graph:
    """Returns the graph of an ONNX file or `ModelProto`, with the model's names for its inputs and dynamic sizes.

    The options quantize its float weights, as those of `gemmc.torch.optimize` do.
    """
    options = Precision.checked(weights, activations, group_size, has_codes=True), checked_patterns(skip)

    def build(model: Any, path: Path | None) -> Imported:
        try:
            from .walk import imported
        except ModuleNotFoundError as error:
            raise Error(f"from_onnx needs the package {error.name}; pip install 'gemmc[files]'") from None
        return imported(model, path, *options)

    if isinstance(path_or_model, str | os.PathLike):
        with refusing(f"{(path := Path(os.fsdecode(path_or_model)))} is not a readable ONNX file"):
            if not path.is_file() or path.stat().st_size >= 2**31:
                raise Error("it is past protobuf's limit of 2 GiB" if path.is_file() else "there is no such file")
            content = path.read_bytes()
        graph, unused, _ = remembered(content, options, lambda: build(content, path))
    else:
        graph, unused, _ = build(path_or_model, None)
    for pattern in unused:
        warnings.warn(f"skip has {pattern!r}, which matches no node's or weight's name", stacklevel=2)
    return graph
