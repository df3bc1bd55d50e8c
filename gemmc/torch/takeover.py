"""Converts one layer in place."""

import operator
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from torch import nn

from ..weights.precision import Precision
from ..weights.quantized import QuantizedWeight
from .changes import announce
from .converted import Converted, Copy, converted_class
from .keys import new_key
from .kinds import kind_of, weights_of
from .matrix import WeightMatrix
from .owners import has_aliases
from .parameter import PackedWeight, steps_to_swap
from .stamps import stamp_of
from .store import Store


def convert(
    layer: nn.Module, scheme: Precision, shared: Collection[str], codes: Mapping[nn.Parameter, QuantizedWeight]
) -> None:
    """Converts one layer, wholly or not at all. It and its weights stay the objects that they were.

    The weights named in `shared` stay plain parameters, beside a packed copy.
    """
    kind: Any = kind_of(layer)
    weights = {name: each for name, each in weights_of(layer).items() if each is not None}
    twin = object.__new__(type(layer) if isinstance(layer, Converted) else converted_class(kind, layer.__class__))
    twin.__dict__.update(vars(layer), _parameters=dict(layer._parameters))
    steps: list[Callable[[], object]] = []
    copies, from_files = {}, layer._codes_from_files() if isinstance(layer, Converted) else {}
    for name, weight in weights.items():
        held = weight.store.settle() if type(weight) is PackedWeight else None
        if held and (held.is_rounded or held.is_in(scheme)):
            continue
        layout = kind.form_of(layer, weight)
        if weight in codes:
            matrix = WeightMatrix.of_codes(codes[weight], layout)
        else:
            is_given_up = not (held or name in shared or has_aliases(weight)) and weight.untyped_storage().resizable()
            matrix = from_files.get(name) or WeightMatrix.rounded(
                held.floats() if held else weight, layout, scheme, is_given_up=is_given_up
            )
        if name in shared:
            copies[name] = Copy(matrix, stamp_of(weight))
        else:
            twin._parameters[name] = PackedWeight(Store(matrix), weight.requires_grad)
            steps += steps_to_swap(weight, twin._parameters[name])
    twin._start(scheme, copies)
    twin._current()
    attributes = vars(twin) | {"_parameters": layer._parameters, "_key": new_key(layer)}
    steps += [partial(vars(layer).update, attributes), partial(object.__setattr__, layer, "__class__", type(twin))]
    announce()
    # No Python code runs in this line, so not even Ctrl-C can come between two steps.
    list(map(operator.call, steps))
    announce()
