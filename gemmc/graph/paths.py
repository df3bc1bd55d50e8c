"""Tells a file's name from what a file holds."""

import os
import re

from ..passes.core.errors import Error

_LONGEST = 4096  # characters of a path
MODEL_SUFFIXES = ".onnx", ".safetensors", ".gguf"
_MLIR_SUFFIXES = ".mlir", ".mlirbc"
# One line that ends in a name with a folder or a suffix, and that neither starts nor is punctuated as MLIR is.
_LIKE_A_PATH = re.compile(r"(?!//|func\.func)[^\n\0{}<>%=\"]*([/\\][^\s{}<>%=\"]*|\.\w{1,12})")


def names_mlir_file(given: object) -> bool:
    is_named_so = isinstance(given, str) and len(given) <= _LONGEST and given.lower().endswith(_MLIR_SUFFIXES)
    return is_named_so and os.path.isfile(str(given))


def refuse_model(name: str, expected: str) -> None:
    if name.lower().endswith(MODEL_SUFFIXES):
        advice = "read a model's weights with gemmc.load_weights, and build a gemmc.Graph from them"
        advice = "make a graph of it with gemmc.from_onnx" if name.lower().endswith(".onnx") else advice
        raise Error(f"{expected}, but {name!r:.200} is a path; {advice}")


def refuse_path(given: object, expected: str, advice: str) -> None:
    """Raises if `given` is a path, as an object or as text. `expected` and `advice` are parts of the message."""
    if not isinstance(given, str | bytes | os.PathLike) or (isinstance(given, str | bytes) and len(given) > _LONGEST):
        return
    name = os.fsdecode(given).strip()
    if isinstance(given, os.PathLike) or _LIKE_A_PATH.fullmatch(name) or os.path.exists(name):
        refuse_model(name, expected)
        raise Error(f"{expected}, but {name!r:.200} is a path; {advice}")
