"""What `compile` and `export` take: a graph, or MLIR as text, a file or a module."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from ..arrays.dtypes import numpy_dtype
from ..graph.graph import Graph
from ..graph.paths import names_mlir_file, refuse_model, refuse_path
from ..graph.source import Lifted, Mlir, Source
from ..passes.core.errors import Error, Refusal
from ..passes.core.literals import Buffer, data_in, decoded, spell_dense, without
from ..process.haste import in_haste
from ..storage.cache import cached
from .mlir_files import decode, read_text


class Module(Protocol):
    """An `ir.Module` of MLIR's Python bindings, whichever package they came in."""

    @property
    def operation(self) -> Any: ...


Compilable = Source | str | os.PathLike[str] | Module


@contextmanager
def opened(caller: str, given: Any) -> Iterator[Source]:
    """Gives the graph or the MLIR that `given` stands for. A refusal in the body names the file, if there is one."""
    expected = f"{caller} takes a gemmc.Graph, or MLIR as text, a file or a module"
    if isinstance(given, Graph | Mlir):
        if isinstance(given, Graph):
            given._schedule()
        yield given
    elif isinstance(given, os.PathLike) or names_mlir_file(given):
        refuse_model(path := os.fsdecode(given), expected)
        text, was_bytecode = _read(path)
        with _located_in("" if was_bytecode else path):
            source = take_apart(text, path)
            del text
            yield source
    elif hasattr(getattr(given, "operation", None), "get_asm"):
        yield take_apart(_printed(given), "the module")
    else:
        refuse_path(given, expected, "give one that exists and ends in .mlir or .mlirbc, or a pathlib.Path")
        if not isinstance(given, str):
            raise Error(f"{expected}, not {type(given).__name__}")
        yield take_apart(given.encode(errors="replace"), "the text")


@contextmanager
def _located_in(file: str) -> Iterator[None]:
    """Puts the file's name into those diagnostics of a refusal that point into the text being compiled."""
    try:
        yield
    except Refusal as refusal:
        refusal.diagnostics = refusal.args = tuple(
            each._replace(file=each.file or file) for each in refusal.diagnostics
        )
        raise


def take_apart(content: Buffer, name: str) -> Mlir:
    """Separates MLIR text from its weights. MLIR sees only the rest, and only if the cache does not know that."""
    rest, literals = without(content, data_in(content))
    text = decode(rest, name)
    if not literals and "dense<[" not in text:
        return Mlir(text)
    blobs = {key: decoded(content, literal) for key, literal in literals.items()}
    sizes = {key: len(blob) for key, blob in blobs.items()}

    @in_haste()
    def lift() -> Lifted:
        from ..lowering import lifting

        return lifting.lift(text, sizes)

    text, weights, left = cached(("lifted", text, sizes), lift)
    for key, spelled in left:
        text = text.replace(spelled, spell_dense(blobs[key]))
    arrays = (
        np.frombuffer(blobs[data] if isinstance(data, str) else data, numpy_dtype(dtype)).reshape(shape)
        for data, dtype, shape in weights
    )
    return Mlir(text, tuple(arrays))


def _read(path: str) -> tuple[Buffer, bool]:
    try:
        with open(path, "rb") as file:
            return read_text(file, path)
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path!r:.200}: {getattr(error, 'strerror', None) or error}") from None


def _printed(module: Module) -> bytes:
    """Returns a module's text. Printing changes nothing, and works for any context and any build of MLIR."""
    stream = io.BytesIO()
    try:
        module.operation.print(file=stream, binary=True, enable_debug_info=True)
    except RuntimeError as error:
        raise Error(f"cannot read the module: {error}") from None
    return stream.getvalue()
