"""The linear layers of a model that is stored as safetensors, on disk or on the Hugging Face hub."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name by which safetensors asks for bf16)
from safetensors import SafetensorError, safe_open

from ..arrays import Array
from ..passes.support.errors import Error

_FLOATS = ("F32", "F16", "BF16")
# A file holds only names and shapes, so a lookup table is told from a linear layer by its name.
_TABLE = re.compile(r"emb(ed|eddings?)?|embed_\w+|\w+_emb(ed|eddings?)?|wte|wpe|shared|relative_attention_bias")
_BUFFER = re.compile(r"(\w+_)?(scales?(_inv)?|zeros|offsets?|cached|mask|ids|bias|pe)")
_TOKEN_TABLE = re.compile(r"embed_tokens|word_embeddings|wte|shared")
_HEAD = re.compile(r"ForCausalLM|LMHeadModel|ForMaskedLM|ForConditionalGeneration")


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def load(self) -> Array:
        with _opened(self.file) as tensors:
            return tensors.get_tensor(self.name)


@dataclass
class Linear:
    """The first layer of some shape, and how many the model has like it."""

    name: str
    n: int
    k: int
    count: int
    _weight: _Stored
    _bias: _Stored | None

    def load(self) -> tuple[Array, Array | None]:
        weight = self._weight.load()
        return weight if weight.shape == (self.n, self.k) else weight.T, self._bias.load() if self._bias else None


def distinct_linears(model: str) -> list[Linear]:
    files, config = _locate(model)
    stored: dict[str, _Stored] = {}
    for file in files:
        with _opened(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118  (it is not a mapping)
                part = tensors.get_slice(name)
                stored[name] = _Stored(file, name, part.get_dtype(), tuple(part.get_shape()))
    has_tied_head = config.get("tie_word_embeddings", True) and _HEAD.search(str(config.get("architectures")))

    distinct: dict[object, Linear] = {}
    unsupported: set[str] = set()
    for name, weight in stored.items():
        module = re.sub(r"[._]?weights?$", "", name)
        if len(weight.shape) != 2 or 0 in weight.shape or _BUFFER.fullmatch(name.rpartition(".")[2]):
            continue
        if weight.dtype not in _FLOATS:
            unsupported.add(weight.dtype)
            continue
        if _TABLE.fullmatch(last := module.rpartition(".")[2]):
            if not (has_tied_head and _TOKEN_TABLE.fullmatch(last)) or "lm_head.weight" in stored:
                continue
            module += " (as the tied head)"
        n, k = weight.shape
        bias = stored.get(name.removesuffix("weight") + "bias")
        if bias and bias.shape == (k,):  # GPT-2 stores its weights K x N
            n, k = k, n
        bias = bias if bias and bias.shape == (n,) and bias.dtype in _FLOATS else None
        key = n, k, weight.dtype, bias is None
        distinct.setdefault(key, Linear(module or name, n, k, 0, weight, bias)).count += 1
    if unsupported:
        print(f"gemmc: note: the matrices of {', '.join(sorted(unsupported))} in {model} are left out", file=sys.stderr)
    if not distinct:
        raise Error(f"{model} has no linear layer: no matrix of f32, f16 or bf16 that is not an embedding table")
    return list(distinct.values())


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise Error(f"{file} is not a readable safetensors file: {error}") from None


def _locate(model: str) -> tuple[list[Path], dict[str, Any]]:
    path = Path(model)
    if not path.exists():
        if model.endswith(".safetensors") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
            raise Error(
                f"{model!r} is not a shape such as 384x3072x768, a file or folder that exists, or a model's name"
            )
        path = _download(model)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise Error(f"{model} has no .safetensors file")
    described = path / "config.json"
    try:
        return files, dict(json.loads(described.read_bytes())) if described.exists() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise Error(f"{described} is not a JSON object: {error}") from None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", "config.json"]))
    except Exception as error:  # the hub's client raises its own errors, and its HTTP library's
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise Error(f"{name!r} is not a file here, and cannot be fetched from the Hugging Face hub: {reason}") from None
