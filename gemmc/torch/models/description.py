"""What a saved folder's `quantization_config` says: how each layer was converted, and which modules were skipped."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from ...passes.core.errors import Error, require_count
from ...passes.core.limits import MAX_DIMENSION
from ...storage.stored import FORMAT, reading
from ...weights.precision import Precision
from ..converted import Converted
from ..kinds import is_layer, layers_of
from .choice import LEFT_ALONE
from .scaled import ScaledActivation

METHOD = "gemmc"

_KEYS = "weights", "activations", "group_size"  # what is saved of a precision


@dataclass
class Description:
    """How a saved model was converted.

    Modules are named as in the base model, so that a class with another head, or none, finds them too.
    """

    usual: Precision = field(default_factory=Precision)
    # An exception is None for a layer or another module that was left alone.
    exceptions: dict[str, Precision | None] = field(default_factory=dict)
    scaled_activations: dict[str, int] = field(default_factory=dict)  # with their widths

    @classmethod
    def of(cls, model: Any) -> Self:
        names = {module: name for name, module in named_modules(model)}
        schemes = {names[each]: _scheme_of(each) for _, each in layers_of(model)}
        [(usual, _)] = Counter(each for each in schemes.values() if each).most_common(1)
        exceptions = {name: each for name, each in schemes.items() if each != usual}
        exceptions |= {name: None for each, name in names.items() if LEFT_ALONE in vars(each) and not is_layer(each)}
        widths = {name: len(each.scales) for each, name in names.items() if isinstance(each, ScaledActivation)}
        return cls(usual, exceptions, widths)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        rest = dict(settings)
        with reading(settings, "the model's quantization_config"):
            del rest["quant_method"], rest["format"]
            exceptions = {name: each and _checked(each) for name, each in rest.pop("exceptions", {}).items()}
            widths = {name: int(width) for name, width in rest.pop("scaled_activations", {}).items()}
            return cls(_checked(rest), exceptions, widths)

    def to_settings(self) -> dict[str, Any]:
        exceptions = {name: each and _settings_of(each) for name, each in self.exceptions.items()}
        optional = {"exceptions": exceptions, "scaled_activations": self.scaled_activations}
        settings = {"quant_method": METHOD, "format": FORMAT, **_settings_of(self.usual)}
        return settings | {key: value for key, value in optional.items() if value}

    def is_needed_for(self, model: Any) -> bool:
        """Whether a saved model needs this description.

        One in f32 that was converted whole, with no options, does not.
        """
        return self != Description() or model.dtype != torch.float32

    def overridden(self, given: Precision) -> "Description":
        """Returns a copy with the options that the user gave in place of the saved ones."""

        def changed(scheme: Precision) -> Precision:
            held = given if given.weights else scheme
            return held._replace(activations=given.activations or scheme.activations)

        exceptions = {name: each and changed(each) for name, each in self.exceptions.items()}
        return Description(changed(self.usual), exceptions, self.scaled_activations)


def named_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    return ((short_name(model, name), module) for name, module in model.named_modules())


def short_name(model: Any, name: str) -> str:
    return name.removeprefix(f"{model.base_model_prefix}.")


def _scheme_of(layer: nn.Module) -> Precision | None:
    return layer._scheme_in_use().formats if isinstance(layer, Converted) else None


def _settings_of(scheme: Precision) -> dict[str, Any]:
    return {key: getattr(scheme, key) for key in _KEYS}


def _checked(settings: Mapping[str, Any]) -> Precision:
    if unknown := settings.keys() - set(_KEYS):
        raise Error(f"it has the unknown key {min(unknown)!r:.60}")
    weights, activations, group_size = map(settings.get, _KEYS)
    # A file's own groups may be of any size, a whole channel included.
    size = group_size and require_count("group_size", group_size, MAX_DIMENSION)
    return Precision.checked(weights, activations, None).formats._replace(group_size=size or None)
