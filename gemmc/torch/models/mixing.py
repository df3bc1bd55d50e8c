"""The default int4: which layers of a model get more than 4 bits.

The yardstick is Q4_0 with its head and tables in Q8_0. A head that is rounded for the norm before it needs only 6
bits, and what that saves goes to the layers whose errors count most. Only shapes, names and that norm decide, so the
choice can be made before any matrix is read.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ...weights.precision import Precision
from ..converted import Converted
from ..kinds import weights_of
from .heads import Peek, head_of, importance_for, vocabulary_of

_VALUES = r"v|wv|v_proj|v_lin|value|c_attn|w?qkv(_proj)?|query_key_value|kv_b_proj"  # alone, or with others
_KEYS = r"k|wk|k_proj|k_lin|key"
_BITS: dict[str | None, int] = {"int4": 4, "int6": 6, "int8": 8}
_MOST_WIDENED = 0.25  # of the weights outside heads and tables, since 4 bits have the fastest kernels


def mixed(
    model: nn.Module, asked: Mapping[nn.Module, Precision], peek: Peek | None = None
) -> dict[nn.Module, Precision]:
    """Returns each layer's precision. Those that were asked for no mix keep theirs, and tied layers get the same.

    `peek` reads a parameter that is not loaded yet.
    """
    names = {layer: name for name, layer in model.named_modules() if layer in asked and asked[layer].may_mix}
    if not names:
        return with_head_weighed(model, asked, peek)
    ties, chosen = _ties(model, names), dict[object, Precision]()
    plain = {layer: asked[layer]._replace(may_mix=False) for layer in names}

    def choose(layer: nn.Module, bits: int, most: int) -> int:
        """Gives a layer that many bits unless it has some already, and returns those that it gets."""
        bits = _bits_held(layer, most) or bits
        scheme = chosen.setdefault(ties[layer], plain[layer]._replace(weights=f"int{bits}"))
        return _BITS[scheme.weights]

    # A layer in 6 bits is 2 above Q4_0, as a head in 6 is 2 below Q8_0. So each weight of the head pays for one.
    head, spare, tokens = head_of(model), 0, vocabulary_of(model)
    if head is not None and head in names:
        spare = _size(head) * (choose(head, 6 if importance_for(head, model, peek) else 8, 8) <= 6)
    for layer in names:
        if isinstance(layer, nn.Embedding):  # one of positions or types is small, and each row serves many tokens
            choose(layer, 6 if layer.num_embeddings == tokens else 8, 8)
    bulk = {layer: name for layer, name in names.items() if ties[layer] not in chosen}
    spare = min(spare, int(_MOST_WIDENED * sum(map(_size, bulk))))
    for layer in _most_sensitive_first(bulk):
        if ties[layer] not in chosen and choose(layer, 6 if _size(layer) <= spare else 4, 6) == 6:
            spare -= _size(layer)
    schemes = {layer: chosen.get(ties[layer], plain[layer]) for layer in names}
    return with_head_weighed(model, {**asked, **schemes}, peek)


def with_head_weighed(
    model: nn.Module, schemes: Mapping[nn.Module, Precision], peek: Peek | None = None
) -> dict[nn.Module, Precision]:
    """Has a head in 6 bits, and its table, rounded for the norm before it. A saved folder names only the bits."""
    head = head_of(model)
    if head is None or head not in schemes or schemes[head].weights != "int6":
        return dict(schemes)
    ties = _ties(model, {layer: name for name, layer in model.named_modules() if layer in schemes})
    importance = importance_for(head, model, peek)
    return {
        layer: each._replace(importance=importance) if ties[layer] == ties[head] else each
        for layer, each in schemes.items()
    }


def _most_sensitive_first(names: Mapping[nn.Module, str]) -> Iterator[nn.Module]:
    """Yields attention's values, then its keys, then the layers that narrow, as an MLP's last does.

    Within each kind it works from the model's two ends towards its middle.
    """
    matrices = {layer: name.rpartition(".")[2].lower() for layer, name in names.items() if _shape(layer)}
    kinds = [[layer for layer, name in matrices.items() if re.fullmatch(each, name)] for each in (_VALUES, _KEYS)]
    kinds.append([layer for layer in matrices if (shape := _shape(layer)) and shape[1] >= 2 * shape[0]])
    for layers in kinds:
        yield from dict.fromkeys(each for pair in zip(reversed(layers), layers, strict=True) for each in pair)


def _bits_held(layer: nn.Module, most: int) -> int | None:
    """Returns the bits that a layer was rounded to, if a mix could have given it those.

    An earlier call may have seen another part of the model, or skipped other layers.
    """
    bits = _BITS.get(layer._scheme_in_use().weights) if isinstance(layer, Converted) else None
    return bits if bits and bits <= most else None


def _ties(model: nn.Module, names: Mapping[nn.Module, str]) -> dict[nn.Module, object]:
    """Returns a key for each layer, the same for tied ones. A model that is still loading only names its ties."""
    sources = getattr(model, "all_tied_weights_keys", None) or {}
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def key_of(layer: nn.Module) -> object:
        weight = layer._parameters.get("weight")
        if weight is not None and weight.is_meta:
            weight = parameters.get(sources.get(f"{names[layer]}.weight", ""), weight)
        return layer if weight is None else id(weight)

    return {layer: key_of(layer) for layer in names}


def _size(layer: nn.Module) -> int:
    return sum(each.numel() for each in weights_of(layer).values() if each is not None)


def _shape(layer: Any) -> tuple[int, int] | None:
    """Returns N and K of a linear layer, or of GPT-2's transposed kind. Any other layer has none."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    return (layer.nf, layer.nx) if hasattr(layer, "nf") else None
