"""GGUF: a file, or all the parts of a split one."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..arrays.conversion import Array
from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error
from ..passes.core.sizes import check_shape
from .contents import DataFile, Entry, ModelWeights, parts_of, refusing
from .gguf_blocks import BLOCKS
from .gguf_widening import widening_of
from .locations import beside

_PLAIN = "F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64"
_MOST_STRINGS, _MOST_RECORDS = 1 << 22, 1 << 16  # far past any vocabulary, and any model's tensors
_LENGTH = struct.Struct("<Q")

_Contents = tuple[dict[str, Entry], dict[str, Any]]  # tensors and metadata


def read(path: Path) -> ModelWeights:
    """Opens a GGUF file, with its other parts if it is split.

    An array in the metadata is an `Entry`. One of strings is read as a list of bytes.
    """
    entries, metadata = _in_file(path)
    if (count := metadata.get("split.count", 0)) not in (0, 1):
        with refusing(f"{path} is one of {count!r:.60} parts"):
            if len(names := parts_of(path.name)) != count:
                raise Error(f"its name must end as -00001-of-{count:05}.gguf does")
            entries, metadata = _joined({name: _in_file(beside(path, name)) for name in names})
    if count and (declared := metadata.get("split.tensors.count", len(entries))) != len(entries):
        raise Error(f"{path} has a split.tensors.count of {declared!r:.60}, but its parts hold {len(entries)} tensors")
    return ModelWeights(path, entries, metadata)


def _joined(parts: dict[str, _Contents]) -> _Contents:
    """Merges the parts of a split file.

    The first part describes the model. The others must be where their names put them, and not contradict it.
    """
    entries, (_, first) = dict[str, Entry](), next(iter(parts.values()))
    for number, (name, (tensors, metadata)) in enumerate(parts.items()):
        expected = first | {"split.no": number, "split.count": len(parts)}
        for key, value in metadata.items():
            is_its_own = key.startswith(("GGUF.", "general.")) or (isinstance(value, Entry) and key in expected)
            if not is_its_own and value != expected.get(key):
                raise Error(f"{name} has {key:.80} {value!r:.60}; expected {expected.get(key)!r:.60}")
        if repeated := entries.keys() & tensors.keys():
            raise Error(f"{min(repeated)!r:.200} is in both {name} and an earlier part")
        entries |= tensors
    return entries, first


def _in_file(path: Path) -> _Contents:
    with refusing(f"{path} is not a readable GGUF file"), np.errstate(over="raise"):
        reader, data = _CheckedReader(path), DataFile(path)
        metadata = {name: _value(field, data) for name, field in reader.fields.items()}
        return {tensor.name: _entry(tensor, data) for tensor in reader.tensors}, metadata


def _value(field: gguf.ReaderField, data: DataFile) -> Any:
    if field.types[0] != gguf.GGUFValueType.ARRAY:
        return field.contents()
    start, end, count = field.parts[-1].tolist()
    if field.types[1] != gguf.GGUFValueType.STRING:
        dtype = np.dtype(_CheckedReader.gguf_scalar_to_np[field.types[1]])
        return Entry((count,), dtype.name, data.reader(start, dtype, (count,)))
    octets = data.reader(start, np.dtype(np.uint8), (end - start,))
    return Entry((count,), "strings", lambda: list(_strings(octets().tobytes())))


def _strings(octets: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(octets):
        start, end = end + 8, end + 8 + _LENGTH.unpack_from(octets, end)[0]
        yield octets[start:end]


def _entry(tensor: gguf.ReaderTensor, data: DataFile) -> Entry:
    kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
    if kind in _PLAIN:
        dtype = numpy_dtype("bf16") if kind == "BF16" else tensor.data.dtype
        return Entry(shape, dtype.name, data.reader(tensor.data_offset, dtype, shape))
    (count, size), rows = gguf.GGML_QUANT_SIZES[tensor.tensor_type], shape[:-1] or (1,)
    check_shape(shape)
    blocks = data.mapper(tensor.data_offset, (*rows, shape[-1] // count, size))
    if kind not in BLOCKS and (wider := widening_of(tensor.tensor_type)):
        return Entry((*rows, shape[-1]), kind, lambda: wider.weights(blocks()), True, widened=wider.describe())
    return Entry((*rows, shape[-1]), kind, lambda: BLOCKS[kind].weights(blocks()), is_quantized=True)


class _CheckedReader(gguf.GGUFReader):
    """A GGUF reader that checks all against the file's size, and gives a metadata array as its start, end and length.

    The library's own believes every count, and makes arrays of each word of a vocabulary, which takes seconds.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if self.byte_order != "I":
            raise Error("it is big-endian")
        self._require(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data.data, dtype, int(count), int(offset))

    def _require(self, end: int) -> None:
        if end > len(self.data):
            raise Error(f"it is truncated or its header is wrong: that needs {end} bytes, and it has {len(self.data)}")

    def _build_fields(self, offs: int, count: int) -> int:
        if (most := max(count, self.fields["GGUF.tensor_count"].contents())) > _MOST_RECORDS:
            raise Error(f"its header claims {most} tensors or keys")
        return super()._build_fields(offs, count)

    def _get_str(self, offset: int) -> tuple[Array, Array]:
        length, text = super()._get_str(offset)
        if len(text) > 1 << 27:
            raise Error(f"its header claims a string of {len(text)} bytes")
        return length, text

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Array], list[int], list[Any]]:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, length = gguf.GGUFValueType(self._get(orig_offs, np.uint32)[0]), self._get(orig_offs + 4, np.uint64)
        end, count = orig_offs + 12, int(length[0])
        if kind in self.gguf_scalar_to_np:
            end += self._get(end, self.gguf_scalar_to_np[kind], count).nbytes
        elif kind != gguf.GGUFValueType.STRING or count > _MOST_STRINGS:
            raise Error(f"its header claims an array of {count} of {kind.name}")
        else:
            octets = self.data.data
            for _ in range(count):
                self._require(end + 8)
                end += 8 + _LENGTH.unpack_from(octets, end)[0]
            self._require(end)
        return end - orig_offs, [np.array([orig_offs + 12, end, count])], [0], [gguf.GGUFValueType.ARRAY, kind]

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        *_, sizes, (number,), _ = field.parts
        kind = next((each for each in gguf.GGMLQuantizationType if each == number), None)
        if kind is None or not (kind.name in (*_PLAIN, *BLOCKS) or widening_of(kind)):
            raise Error(
                f"{field.name!r:.200} has the type {f'number {number}' if kind is None else kind.name}, "
                "which the installed gguf package does not decode to numbers that an encoding holds"
            )
        if len(sizes) > 4:
            raise Error(f"its header gives {field.name!r:.200} {len(sizes)} axes")
        self._require(math.prod(sizes.tolist()) // 8)  # before the library multiplies them in 64 bits
        return field
