"""What every format's reader gives, and what they share."""

import json
import math
import mmap
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..arrays.conversion import Array
from ..passes.core.errors import Error
from ..passes.core.sizes import spell
from ..weights.quantized import QuantizedWeight

_FROM_DAMAGE = Error, OSError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError


class Mapped(NamedTuple):
    """Bytes of a mapped file."""

    octets: Array
    give_back: Callable[[], None]  # their pages, which come again when they are read


class Entry(NamedTuple):
    """A tensor that has not been read."""

    shape: tuple[int, ...]
    kind: str  # NumPy's name for the dtype, or the format's for the quantization
    read: Callable[[], Any]
    is_quantized: bool = False
    mapped: Callable[[], Mapped] | None = None  # its bytes, if they are a safetensors file's
    widened: str = ""  # from what and to what, if no encoding is its type's own


class LinearNode(NamedTuple):
    """A linear layer, in a format that has a graph."""

    name: str
    weight: str
    bias: str | None
    is_transposed: bool  # whether the weight is stored [K, N]


class ModelWeights(Mapping[str, Array | QuantizedWeight]):
    """A model's tensors by name. It keeps none: each look-up reads the file, and gives the caller its own copy."""

    def __init__(
        self,
        path: Path,
        entries: dict[str, Entry],
        metadata: Mapping[str, Any] = {},
        uses: list[LinearNode] | None = None,
    ) -> None:
        self._path, self._entries, self._metadata, self._uses = path, entries, metadata, uses

    def __getitem__(self, name: str) -> Array | QuantizedWeight:
        return stored._in_own_memory() if isinstance(stored := self._borrowed(name), QuantizedWeight) else stored

    def _borrowed(self, name: str) -> Array | QuantizedWeight:
        """Reads a tensor, but may leave its codes in the mapped file. The caller must copy them out soon."""
        entry = self._entries[name]
        with refusing(f"{name!r:.200} in {self._path} cannot be read"):
            return entry.read()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        quantized = sum(entry.is_quantized for entry in self._entries.values())
        return f"<the {len(self)} tensors of {self._path}, {quantized} of them quantized>"


class DataFile:
    """A file that tensors are read from.

    A mapping stays resident once touched, and kills the process if the file shrinks. So only codes are mapped, for as
    long as it takes to move them.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._status = path.absolute(), path.stat()
        self.size = self._status.st_size
        self._mapping: Callable[[], mmap.mmap | None] = lambda: None

    def reader(self, start: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Callable[[], Array]:
        end = self._end_of(start, math.prod(shape) * dtype.itemsize)

        def read() -> Array:
            with self._opened() as file:
                return np.fromfile(file, np.uint8, end - start, offset=start).view(dtype).reshape(shape)

        return read

    def mapper(self, start: int, shape: tuple[int, ...]) -> Callable[[], Mapped]:
        """Does as `reader`, for bytes that stay in the file."""
        end = self._end_of(start, math.prod(shape))

        def map_bytes() -> Mapped:
            with self._opened() as file:
                mapping = self._mapping() or mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapping, first = weakref.ref(mapping), start - start % mmap.PAGESIZE
            octets = np.frombuffer(mapping, np.uint8, end - start, start).reshape(shape)
            return Mapped(octets, partial(mapping.madvise, mmap.MADV_DONTNEED, first, end - first))

        return map_bytes

    def _end_of(self, start: int, length: int) -> int:
        if not 0 <= start <= (end := start + length) <= self.size:
            raise Error(f"a tensor lies at bytes {start} to {end} of {self._path.name}, which has only {self.size}")
        return end

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self._path.open("rb") as file:
            now = os.fstat(file.fileno())
            if (now.st_size, now.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
                raise Error(f"{self._path.name} has changed since it was opened; load it again")
            yield file


@contextmanager
def refusing(what: str, *theirs: type[Exception]) -> Iterator[None]:
    """Names `what` in the errors that a damaged file causes. `theirs` are those of the format's library."""
    caught: tuple[type[Exception], ...] = (*_FROM_DAMAGE, *theirs)
    try:
        yield
    except caught as error:
        raise Error(f"{what}: {' '.join(str(error).split()):.400}") from None


def require_shape(what: str, entry: Entry, shape: tuple[int, ...]) -> None:
    if entry.shape != shape:
        raise Error(f"{what} has shape {spell(entry.shape)}; expected {spell(shape)}")


def split_bytes(packed: Array, bits: int) -> Array:
    """Splits little-endian integers along the last axis into their 2-, 4- or 8-bit fields, the lowest first."""
    octets = np.ascontiguousarray(packed).view(np.uint8)
    fields = [(octets >> shift) & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*octets.shape[:-1], -1)


def parts_of(name: str) -> list[str]:
    """Returns the names of all the parts of a split GGUF file, given one. For any other name the list is empty."""
    split = re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", name)
    return [f"{split[1]}-{part + 1:05}{split[2]}" for part in range(int(split[3]))] if split else []


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object, or returns an empty dict if there is no such file."""
    with refusing(f"{path} is not a JSON object"):
        found = json.loads(path.read_bytes()) if path.is_file() else {}
        if not isinstance(found, dict):
            raise Error(f"it holds a {type(found).__name__}")
    return found
