"""Safetensors: a file, or a folder of shards."""

import json
import re
from collections import defaultdict
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bf16 and fp8)
import numpy as np
from safetensors import SafetensorError, safe_open

from ..passes.core.errors import Error
from .contents import DataFile, Entry, ModelWeights, read_json, refusing
from .locations import beside, folder_of
from .methods import with_weights_joined
from .weight_files import NoSafetensors, named_weights

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_SHARD = re.compile(r"(?P<stem>.*\D)(?P<number>\d+)(?P<rest>-of-(?P<count>\d+)\D.*)")


def read(path: Path) -> ModelWeights:
    entries = _in_folder(path) if path.is_dir() else _in_file(path)
    return ModelWeights(path, with_weights_joined(entries, folder_of(path)))


def _in_folder(folder: Path) -> dict[str, Entry]:
    """Lists the tensors in a folder, choosing among its files as Transformers does."""
    if named := named_weights(read_json(config := folder / "config.json")):
        with refusing(f"transformers_weights in {config} cannot be followed"):
            file = beside(config, named)
        return _in_index(file, config) if named.endswith(".json") else _in_file(file)
    if (whole := folder / "model.safetensors").is_file():
        return _in_file(whole)
    if (index := folder / "model.safetensors.index.json").is_file():
        return _in_index(index, index)
    files = sorted(file for file in folder.glob("[!.]*.safetensors") if file.is_file() or not file.exists())
    if not files:
        raise NoSafetensors(f"{folder} has no .safetensors file; for GGUF or ONNX, name the file itself")
    _require_every_shard(files)
    entries: dict[str, Entry] = {}
    for file in files:
        more = _in_file(file)
        if repeated := entries.keys() & more.keys():
            raise Error(f"{min(repeated)!r:.200} is in both {file} and another file there; name the one to read")
        entries |= more
    return entries


def _require_every_shard(files: list[Path]) -> None:
    """Refuses a folder that lacks a shard.

    With no index, only a name such as model-00001-of-00002 tells of the others. Some writers count from 0.
    """
    numbers = defaultdict(set)
    for shard in filter(None, (_SHARD.fullmatch(file.name) for file in files)):
        numbers[shard["stem"], shard["rest"], int(shard["count"]), len(shard["number"])].add(int(shard["number"]))
    for (stem, rest, count, digits), present in numbers.items():
        first = min(1, *present)
        if (absent := next((each for each in range(first, first + count) if each not in present), None)) is not None:
            raise Error(f"{files[0].parent} lacks the shard {stem}{absent:0{digits}}{rest}")


def _in_index(index: Path, anchor: Path) -> dict[str, Entry]:
    """Lists the tensors of an index's shards, which lie beside `anchor`.

    Unlisted ones count too, as in Transformers.
    """
    places, entries = read_json(index).get("weight_map"), dict[str, Entry]()
    with refusing(f"{index} is not a usable index"):
        if not isinstance(places, dict) or not places or not all(isinstance(file, str) for file in places.values()):
            raise Error("its weight_map must give the name of a file for each tensor")
        shards = {file: _in_file(beside(anchor, file)) for file in dict.fromkeys(places.values())}
        for name, file in places.items():
            if name not in shards[file]:
                raise Error(f"it puts {name!r:.200} in {file}, which does not hold it")
        for file, shard in shards.items():
            for name in shard.keys() & entries.keys():
                if not _are_equal(shard[name], entries[name]):
                    raise Error(f"{name!r:.200} has one value in {file}, and another in an earlier shard")
            entries |= shard
    return entries


def _are_equal(first: Entry, second: Entry) -> bool:
    return (first.shape, first.kind) == (
        second.shape,
        second.kind,
    ) and first.read().tobytes() == second.read().tobytes()


def _in_file(path: Path) -> dict[str, Entry]:
    with refusing(f"{path} is not a readable safetensors file", SafetensorError):
        # The library checks the header against the file. It cannot give NumPy fp8, so the offsets are needed too.
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            names, header = checked.keys(), json.loads(file.read(length))
        data, entries = DataFile(path), {}
        for name in names:
            kind, shape, (start, end) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
            if kind not in _DTYPES:
                raise Error(f"{name!r:.200} has the type {kind}, which gemmc does not read")
            dtype = np.dtype(_DTYPES[kind])
            reader, mapper = data.reader(at := 8 + length + start, dtype, tuple(shape)), data.mapper(at, (end - start,))
            entries[name] = Entry(tuple(shape), dtype.name, reader, mapped=mapper)
        return entries
