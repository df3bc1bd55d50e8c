"""Gives a model on the meta device its weights, converting each layer before the next is read."""

import re
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from ..arrays import Array
from ..files.contents import ModelWeights
from ..passes.support.errors import Error
from ..passes.support.sizes import spell
from ..weights import QuantizedWeight
from .conversion import chosen_layers, convert, fuse_and_pack, with_progress
from .convolution import Conv
from .kinds import kind_of, layers_of, weights_of
from .linear import Linear
from .scheme import Scheme, Weights

_FLOATS = "float64", "float32", "float16", "bfloat16"
# Buffers that older versions of Transformers saved.
_OBSOLETE = r"position_ids$", r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$"


def fill(model: Any, tensors: ModelWeights, scheme: Scheme, skip: Any) -> None:
    shared = _sharing_a_parameter(model, tensors)
    _note_unused(model, tensors)
    layers = {
        f"{name}.{key}": module for name, module in chosen_layers(model, skip).items() for key in weights_of(module)
    }
    linears = (name for name, each in layers_of(model) if kind_of(each) is Linear and not isinstance(each, nn.Linear))
    transposed = {f"{name}.weight" for name in linears}

    for name, buffer in model.named_buffers():
        if name in tensors:
            buffer.copy_(_floats(_read(tensors, name, buffer, False), buffer.dtype, False))
    read: dict[nn.Module, dict[str, tuple[QuantizedWeight | None, bool]]] = defaultdict(dict)
    # Biases and norms come first, so that a layer is whole when its last weight is read.
    for names in with_progress(sorted(shared, key=lambda names: not layers.keys().isdisjoint(names)), "reading"):
        dtype, owners = _dtype_of(model, names[0]), [name for name in names if name in layers]
        codes = _fill_parameter(model, tensors, names, names[0] in transposed, [layers[name] for name in owners])
        for name in owners:
            read[module := layers[name]][name.rpartition(".")[2]] = codes, len(names) > 1
            if len(read[module]) == len(weights_of(module)):
                weights = read.pop(module).items()
                tied = [key for key, (_, is_tied) in weights if is_tied]
                convert(module, scheme, dtype, tied, {key: each for key, (each, _) in weights if each})
    fuse_and_pack(model)


def _fill_parameter(
    model: Any, tensors: ModelWeights, names: list[str], is_transposed: bool, layers: list[nn.Module]
) -> QuantizedWeight | None:
    """`layers` are those of its owners that are to be converted. It returns the codes, if it is stored as such."""
    is_matrix = not any(kind_of(module) is Conv for module in layers)
    stored = _read(tensors, names[0], model.get_parameter(names[0]), is_transposed, is_matrix)
    if len(names) > 1 or not layers or not isinstance(stored, QuantizedWeight):
        parameter = nn.Parameter(_floats(stored, _dtype_of(model, names[0]), is_transposed), requires_grad=False)
        for owner, _, key in (name.rpartition(".") for name in names):
            setattr(model.get_submodule(owner), key, parameter)
    return stored if isinstance(stored, QuantizedWeight) else None


def sharing(array: Array) -> torch.Tensor:
    """The same memory, as a tensor."""
    if not isinstance(dtype := getattr(torch, array.dtype.name, None), torch.dtype):
        raise Error(f"PyTorch has no {array.dtype.name}")
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def _sharing_a_parameter(model: Any, tensors: ModelWeights) -> list[list[str]]:
    """The names of each parameter, the first being one that the file has."""
    tied, groups = defaultdict(list), []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied[parameter].append(name)
    if missing := [names[0] for names in tied.values() if not any(name in tensors for name in names)]:
        raise Error(f"{tensors._path} lacks {_some(missing)}, which {type(model).__name__} needs")
    for names in tied.values():
        first, *others = sorted(names, key=lambda name: name not in tensors)
        # As in Transformers, a file that gives them different values unties them.
        apart = [name for name in others if name in tensors and not _are_equal(tensors[first], tensors[name])]
        groups += [[first, *(name for name in others if name not in apart)], *([name] for name in apart)]
        for name in apart:
            model.all_tied_weights_keys.pop(name, None)
    return groups


def _are_equal(*pair: Weights) -> bool:
    first, second = (each.dequantize() if isinstance(each, QuantizedWeight) else each for each in pair)
    return np.array_equal(first, second)


def _note_unused(model: Any, tensors: ModelWeights) -> None:
    known = {*model.state_dict(), *dict(model.named_buffers())}
    ignored = re.compile("|".join([*_OBSOLETE, *(model._keys_to_ignore_on_load_unexpected or ())]))
    unused = [name for name in tensors if name not in known and not ignored.search(name)]
    # Older GPTQ files give every layer a bias, of zeros if it had none.
    if unused := [name for name in unused if not name.endswith(".bias") or sharing(np.asarray(tensors[name])).any()]:
        warnings.warn(f"{type(model).__name__} has no use for {_some(unused)} in {tensors._path}", stacklevel=4)


def _some(names: list[str]) -> str:
    return f"{', '.join(names[:3]):.300}" + f" and {len(names) - 3} more" * (len(names) > 3)


def _dtype_of(model: Any, name: str) -> torch.dtype:
    """Some models name the modules that would overflow in 16 bits."""
    dtype, patterns = model.get_parameter(name).dtype, list(model._keep_in_fp32_modules_strict or ())
    patterns += list(model._keep_in_fp32_modules or ()) * (dtype == torch.float16)
    return torch.float32 if dtype.is_floating_point and any(f".{each}." in f".{name}." for each in patterns) else dtype


def _read(
    tensors: ModelWeights, name: str, empty: torch.Tensor, is_transposed: bool, is_matrix: bool = True
) -> Weights:
    """Codes are `[N, K]` even for a layer whose floats are transposed. A convolution checks its own."""
    stored, what = tensors[name], f"{name} in {tensors._path}"
    expected = tuple(empty.shape)[:: -1 if is_transposed and isinstance(stored, QuantizedWeight) else 1]
    if stored.shape != expected and (is_matrix or not isinstance(stored, QuantizedWeight)):
        raise Error(f"{what} has shape {spell(stored.shape)}, but the configuration makes it {spell(expected)}")
    needs_floats = isinstance(empty, nn.Parameter) and empty.is_floating_point()
    if needs_floats and isinstance(stored, np.ndarray) and stored.dtype.name not in _FLOATS:
        raise Error(f"{what} is {stored.dtype.name}; from_pretrained takes floats of 16 bits or more, GPTQ and AWQ")
    return stored


def _floats(stored: Weights, dtype: torch.dtype, is_transposed: bool) -> torch.Tensor:
    if isinstance(stored, QuantizedWeight):
        stored = stored.dequantize().T if is_transposed else stored.dequantize()
    # A copy, in PyTorch's own memory, is one whose changes `stamps.py` can see.
    return sharing(stored).to(dtype, copy=True, memory_format=torch.contiguous_format)
