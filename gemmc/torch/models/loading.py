"""Converts a model while Transformers loads it, so that it is never whole in floats."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...files.contents import refusing
from ...files.saved import PARTS
from ...ops.held_weights import HeldWeights
from ...passes.core.errors import Error
from ...passes.core.sizes import spell
from ...weights.precision import Precision, UnfitWeights
from ...weights.quantized import QuantizedWeight
from ..kinds import kind_of, layers_of, weights_of
from ..matrix import TensorForm, WeightMatrix
from ..parameter import PackedWeight
from ..state import Parts, codes_of, take_parts
from ..store import Store
from .choice import left_alone, skipped_by
from .conversion import convert_model
from .description import Description, named_modules
from .heap import return_freed_memory
from .scaled import ScaledActivation

_PART = f"_({'|'.join(PARTS)})$"
_NOT_BEFORE = "it was not converted in the model that was saved"


class _WeightPlace(NamedTuple):
    """Where a layer's weight goes."""

    layer: nn.Module
    name: str
    layout: TensorForm


class Loading:
    """Converts a model on the meta device as it loads. `has_parts` says that the files hold codes that gemmc saved."""

    def __init__(self, model: Any, description: Description, skip: list[str], has_parts: bool) -> None:
        self._model, self._errors, modules = model, list[Error](), dict(named_modules(model))
        for name, width in description.scaled_activations.items():
            if name in modules and not modules[name].state_dict() and not modules[name]._modules:
                owner, _, key = name.rpartition(".")
                setattr(modules[owner], key, ScaledActivation(modules[name], width))
        schemes = {module: description.exceptions.get(name, description.usual) for name, module in modules.items()}
        self._skipped = {module: _NOT_BEFORE for module, scheme in schemes.items() if scheme is None}
        self._skipped |= (by_patterns := skipped_by(skip, model))
        self._reasons = self._skipped | left_alone(model, by_patterns)
        chosen = (layer for _, layer in layers_of(model) if layer not in self._reasons)
        self._schemes = {layer: scheme for layer in chosen if (scheme := schemes[layer])}
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._slots, self._ignored = dict(_slots_of(model)), model._keys_to_ignore_on_load_missing
        if has_parts:  # which Transformers loads into buffers, by its own rules for their names
            model._keys_to_ignore_on_load_missing = {*(self._ignored or ()), rf"weight\w*{_PART}"}
            for layer, slots in groupby(self._slots.values(), attrgetter("layer")):
                layer.register_parameter = partial(_register_parameter, list(slots))
            for layer, name, _ in self._slots.values():
                for part in PARTS:
                    layer.register_buffer(f"{name}_{part}", torch.empty(0, dtype=torch.uint8, device="meta"))

    def takes(self, key: str) -> bool:
        """Whether gemmc checks that tensor itself, since its shape need not be a parameter's."""
        return re.sub(_PART, "", key) in self._slots

    def weight_for(self, key: str, tensor: Tensor) -> Tensor:
        """Returns what the model is to hold for a tensor that has just been read."""
        if (slot := self._slots.get(key)) is None:
            return tensor
        layout, matrix = slot.layout, None
        try:
            if type(tensor) is PackedWeight:
                with refusing(f"{key} does not fit the configuration"):
                    matrix = WeightMatrix.of_codes(tensor.store.matrix.codes(), layout)
            elif slot.layer in self._schemes and key not in self._tied and tensor.shape == layout.shape:
                matrix = WeightMatrix.rounded(tensor, layout, self._schemes[slot.layer])
        except UnfitWeights:
            pass  # `convert_model` meets it again, and says so
        except Error as error:  # which Transformers would log, and replace with one that names no cause
            self._errors.append(error)
        return_freed_memory()
        return tensor if matrix is None else PackedWeight(Store(matrix))

    def finish(self) -> None:
        """Completes the conversion, once every tensor is in its place."""
        if self._errors:
            raise self._errors[0]
        self._model._keys_to_ignore_on_load_missing = self._ignored
        codes = dict[nn.Parameter, QuantizedWeight]()
        for key, (layer, name, layout) in self._slots.items():
            vars(layer).pop("register_parameter", None)
            weight, parts = layer._parameters[name], _loaded(take_parts(layer._buffers, name))
            if parts or hasattr(weight, "is_placeholder"):
                with refusing(f"{key} cannot be read"):
                    saved = codes_of(parts)
                if saved.shape != layout.matrix_shape:
                    raise _misfit(f"the codes of {key} have", saved.shape, layout.matrix_shape)
                if hasattr(weight, "is_placeholder"):
                    setattr(layer, name, PackedWeight(Store(WeightMatrix.of_codes(saved, layout))))
                else:
                    codes[weight] = saved
            if weight.shape != layout.shape:
                raise _misfit(f"{key} has", weight.shape, layout.shape)
        convert_model(self._model, self._schemes, self._reasons, self._skipped, codes | self._unpack_the_rest())

    def _unpack_the_rest(self) -> dict[nn.Parameter, QuantizedWeight]:
        """Gives floats to tables and to layers that are left alone, and returns the codes that they had."""
        places = [
            (module, name, weight)
            for module in self._model.modules()
            for name, weight in (module._parameters | module._buffers).items()
            if type(weight) is PackedWeight
        ]
        owners, unpacked = Counter(weight for *_, weight in places), dict[Tensor, nn.Parameter]()
        codes: dict[nn.Parameter, QuantizedWeight] = {}
        for module, name, weight in places:
            if owners[weight] > 1 or module not in self._schemes:
                if weight not in unpacked:
                    unpacked[weight] = nn.Parameter(weight.store.settle().floats())
                    codes |= (
                        {unpacked[weight]: weight.store.matrix.codes()}
                        if weight.store.matrix.scheme.is_quantized
                        else {}
                    )
                setattr(module, name, unpacked[weight].data if name in module._buffers else unpacked[weight])
        return codes


def _misfit(what: str, found: Sequence[int], expected: Sequence[int]) -> Error:
    advice = "for a layer of another size, open the model as it was saved and then replace the layer"
    return Error(f"{what} shape {spell(found)}, but the configuration makes it {spell(expected)}; {advice}")


def _slots_of(model: Any) -> Iterator[tuple[str, _WeightPlace]]:
    """Yields each weight's key and place. Some models keep modules in a wider dtype, as 16 bits would overflow."""
    wider = model._get_dtype_plan(model.config.dtype)
    for prefix, layer in layers_of(model):
        for name, weight in weights_of(layer).items():
            if weight is not None and weight.ndim > 1 and weight.numel():
                key, groups = f"{prefix}.{name}", kind_of(layer).transposed_groups(layer)
                dtype = next((wider[each] for each in wider if re.search(each.replace("*", ".*"), key)), weight.dtype)
                yield key, _WeightPlace(layer, name, TensorForm(weight.shape, dtype, False, groups))


def _register_parameter(slots: list[_WeightPlace], name: str, parameter: Any) -> None:
    """Stands in for a layer's `register_parameter` while it loads.

    Transformers' initializers look at a weight, so none gets a placeholder.
    """
    layer = slots[0].layer
    if parameter is not None and parameter.dtype is torch.uint8:
        for _, _, layout in (slot for slot in slots if slot.name == name):

            @cache
            def held() -> HeldWeights:
                return HeldWeights(codes_of(_loaded(take_parts(dict(layer._buffers), name))))

            parameter = PackedWeight(Store(WeightMatrix(held, layout, Precision(), None)))
            parameter._is_hf_initialized = parameter.is_placeholder = True
    type(layer).register_parameter(layer, name, parameter)


def _loaded(parts: Parts) -> Parts:
    return {part: each for part, each in parts.items() if each.numel()}
