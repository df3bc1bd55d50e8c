"""The linear layers of a model, in any file that `load_weights` reads."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .. import QuantizedWeight, load_weights
from ..arrays.conversion import Array
from ..files.contents import LinearNode, ModelWeights, read_json

_FLOATS = ("float32", "float16", "bfloat16")
# Only ONNX has a graph. In the others a lookup table is told from a linear layer by its name.
_TABLE = re.compile(
    r"emb(ed|eddings?)?|embed_\w+|\w+_emb(d|ed|eddings?)?|wte|wpe|shared|relative_attention_bias|token_types"
)
_BUFFER = re.compile(r"(\w+_)?(scales?(_inv)?|zeros|zero_point|offsets?|cached|mask|ids|bias|pe)")
_TOKEN_TABLE = re.compile(r"embed_tokens|word_embeddings|wte|shared|token_embd")
_HEAD = re.compile(r"ForCausalLM|LMHeadModel|ForMaskedLM|ForConditionalGeneration")


@dataclass
class DistinctLinear:
    """The first layer of some shape and type, and how many the model has like it."""

    name: str
    n: int
    k: int
    count: int
    stored_as: str | None  # the file's name for its quantization
    _file: ModelWeights
    _use: LinearNode

    def load(self) -> tuple[Array | QuantizedWeight, Array | None]:
        weight, bias = self._file[self._use.weight], self._use.bias
        weight = np.asarray(weight).T if self._use.is_transposed else weight
        return weight, None if bias is None else np.asarray(self._file[bias])


def distinct_linears(model: str) -> list[DistinctLinear]:
    file = load_weights(model)
    distinct: dict[object, DistinctLinear] = {}
    unsupported: set[str] = set()
    for use in _by_names(file) if file._uses is None else file._uses:
        weight, bias = file._entries[use.weight], file._entries.get(use.bias or "")
        if len(weight.shape) != 2 or 0 in weight.shape:
            continue
        if weight.kind not in _FLOATS and not weight.is_quantized:
            unsupported.add(weight.kind)
            continue
        n, k = weight.shape[:: -1 if use.is_transposed else 1]
        use = use if bias and bias.shape == (n,) and bias.kind in _FLOATS else use._replace(bias=None)
        layer = DistinctLinear(use.name, n, k, 0, weight.kind if weight.is_quantized else None, file, use)
        distinct.setdefault((n, k, weight.kind, use.bias is None), layer).count += 1
    if unsupported:
        print(f"gemmc: note: the matrices of {', '.join(sorted(unsupported))} in {model} are left out", file=sys.stderr)
    return list(distinct.values())


def _by_names(file: ModelWeights) -> Iterator[LinearNode]:
    has_tied_head = _has_tied_head(file)
    for name, weight in file._entries.items():
        module = re.sub(r"[._]?weights?$", "", name)
        if len(weight.shape) != 2 or _BUFFER.fullmatch(name.rpartition(".")[2]):
            continue
        if _TABLE.fullmatch(last := module.rpartition(".")[2]):
            if not (has_tied_head and _TOKEN_TABLE.fullmatch(last)):
                continue
            module += " (as the tied head)"
        bias, (n, k) = name.removesuffix("weight") + "bias", weight.shape
        # GPT-2 stores its floats K x N.
        is_transposed = not weight.is_quantized and n != k and bias in file and file._entries[bias].shape == (k,)
        yield LinearNode(module or name, name, bias, is_transposed)


def _has_tied_head(file: ModelWeights) -> bool:
    if architecture := file._metadata.get("general.architecture"):
        return "output.weight" not in file and bool(file._metadata.get(f"{architecture}.attention.causal", True))
    config = read_json(file._path / "config.json")
    has_head = _HEAD.search(str(config.get("architectures")))
    return bool(has_head and config.get("tie_word_embeddings", True) and "lm_head.weight" not in file)
