"""Converts a model while Transformers loads it, so that it is never whole in floats."""

import re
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
from ..parameter import IS_LOADING, PackedWeight
from ..state import Parts, codes_of, take_parts
from ..store import Store
from .choice import left_alone, skipped_by
from .conversion import convert_model
from .description import Description, named_modules
from .heads import Peek
from .heap import return_freed_memory
from .mixing import mixed, with_head_weighed
from .scaled import ScaledActivation
from .tables import holders_of, share_codes, tables_of

_PART = f"_({'|'.join(PARTS)})$"
_NOT_BEFORE = "it was not converted in the model that was saved"


class _WeightPlace(NamedTuple):
    """Where a layer's weight goes."""

    layer: nn.Module
    name: str
    layout: TensorForm


class Loading:
    """Converts a model on the meta device as it loads. `has_parts` says that the files hold codes that gemmc saved."""

    def __init__(
        self, model: Any, description: Description, skip: list[str], has_parts: bool, peek: Peek | None
    ) -> None:
        self._model, self._errors, modules = model, list[Error](), dict(named_modules(model))
        for name, width in description.scaled_activations.items():
            if name in modules and not modules[name].state_dict() and not modules[name]._modules:
                owner, _, key = name.rpartition(".")
                setattr(modules[owner], key, ScaledActivation(modules[name], width))
        schemes = {module: description.exceptions.get(name, description.usual) for name, module in modules.items()}
        self._skipped = {module: _NOT_BEFORE for module, scheme in schemes.items() if scheme is None}
        self._skipped |= (by_patterns := skipped_by(skip, model))
        self._reasons = self._skipped | left_alone(model, by_patterns)
        layers = [*tables_of(model, of_any_kind=has_parts), *layers_of(model)]
        chosen = (layer for _, layer in layers if layer not in self._reasons)
        self._schemes = mixed(model, {layer: scheme for layer in chosen if (scheme := schemes[layer])}, peek)
        self._has_parts = has_parts
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._slots, self._ignored = dict(_slots_of(model, layers)), model._keys_to_ignore_on_load_missing
        if has_parts:  # which Transformers loads into buffers, by its own rules for their names
            model._keys_to_ignore_on_load_missing = {*(self._ignored or ()), rf"(weight\w*|_proj){_PART}"}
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
                matrix.leave_file(self._schemes.get(slot.layer, Precision()).activations)
            elif (scheme := self._for_floats(slot.layer)) and key not in self._tied and tensor.shape == layout.shape:
                matrix = WeightMatrix.rounded(tensor, layout, scheme)
        except UnfitWeights:
            pass  # `convert_model` meets it again, and says so
        except Error as error:  # which Transformers would log, and replace with one that names no cause
            self._errors.append(error)
        return_freed_memory()
        return tensor if matrix is None else PackedWeight(Store(matrix))

    def _for_floats(self, layer: nn.Module) -> Precision | None:
        """Returns how a layer is converted if its weights come as floats. Tables and experts saved so stay so."""
        scheme, is_table = self._schemes.get(layer), isinstance(layer, nn.Embedding)
        if scheme and scheme.is_quantized and self._has_parts and (is_table or kind_of(layer)._holds_stacks):
            scheme = Precision()
        return None if is_table and not (scheme and scheme.is_quantized) else scheme

    def finish(self) -> None:
        """Completes the conversion, once every tensor is in its place."""
        if self._errors:
            raise self._errors[0]
        self._model._keys_to_ignore_on_load_missing = self._ignored
        codes = dict[nn.Parameter, QuantizedWeight]()
        loaded = {key: _loaded(take_parts(slot.layer._buffers, slot.name)) for key, slot in self._slots.items()}
        for key in sorted(loaded, key=lambda key: not loaded[key]):  # of layers that are tied, only one has the codes
            layer, name, layout = self._slots[key]
            vars(layer).pop("register_parameter", None)
            weight = layer._parameters[name]
            if loaded[key] or hasattr(weight, "is_placeholder"):
                with refusing(f"{key} cannot be read"):
                    saved = codes_of(loaded.pop(key))
                if saved.shape != layout.matrix_shape:
                    raise _misfit(f"the codes of {key} have", saved.shape, layout.matrix_shape)
                if vars(weight).pop("is_placeholder", False):
                    weight.move_to(Store(WeightMatrix.of_codes(saved, layout)))
                elif type(weight) is not PackedWeight:
                    codes[weight] = saved
            if weight.shape != layout.shape:
                raise _misfit(f"{key} has", weight.shape, layout.shape)
        codes |= self._unpack_the_rest()
        has_codes = {layer: any(map(_is_quantized, weights_of(layer).values())) for layer in self._schemes}
        schemes = {layer: own if has_codes[layer] else self._for_floats(layer) for layer, own in self._schemes.items()}
        chosen = with_head_weighed(self._model, {layer: each for layer, each in schemes.items() if each})
        convert_model(self._model, chosen, self._reasons, self._skipped, codes)

    def _unpack_the_rest(self) -> dict[nn.Parameter, QuantizedWeight]:
        """Gives floats to the modules that are not converted, and returns the codes that they had."""
        places = [
            (module, name, weight)
            for module in self._model.modules()
            for name, weight in (module._parameters | module._buffers).items()
            if type(weight) is PackedWeight
        ]
        holders, unpacked = holders_of(self._model), dict[Tensor, nn.Parameter]()
        codes: dict[nn.Parameter, QuantizedWeight] = {}
        for module, name, weight in places:
            tied = holders[id(weight)]
            if (
                module not in self._schemes
                or hasattr(weight, IS_LOADING)
                or (len(tied) > 1 and not share_codes(tied, self._schemes))
            ):
                if weight not in unpacked:
                    unpacked[weight] = nn.Parameter(weight.store.settle().floats())
                    codes |= (
                        {unpacked[weight]: weight.store.matrix.codes()._in_own_memory()}
                        if weight.store.matrix.scheme.is_quantized
                        else {}
                    )
                setattr(module, name, unpacked[weight].data if name in module._buffers else unpacked[weight])
        return codes


def _is_quantized(weight: Any) -> bool:
    return type(weight) is PackedWeight and weight.store.matrix.scheme.is_quantized


def _misfit(what: str, found: Sequence[int], expected: Sequence[int]) -> Error:
    advice = "for a layer of another size, open the model as it was saved and then replace the layer"
    return Error(f"{what} shape {spell(found)}, but the configuration makes it {spell(expected)}; {advice}")


def _slots_of(model: Any, layers: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, _WeightPlace]]:
    """Yields each weight's key and place. Some models keep modules in a wider dtype, as 16 bits would overflow."""
    wider = model._get_dtype_plan(model.config.dtype)
    for prefix, layer in layers:
        for name, weight in weights_of(layer).items():
            if weight is not None and weight.ndim > 1 and weight.numel():
                key, kind = f"{prefix}.{name}", kind_of(layer)
                dtype = next((wider[each] for each in wider if re.search(each.replace("*", ".*"), key)), weight.dtype)
                yield (
                    key,
                    _WeightPlace(
                        layer,
                        name,
                        TensorForm(weight.shape, dtype, False, kind.transposed_groups(layer), kind._holds_stacks),
                    ),
                )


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
