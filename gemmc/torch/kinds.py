"""Which of PyTorch's modules gemmc converts, and into what."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .converted import Converted, base_of, kind_of_class
from .parameter import PackedWeight
from .subclasses import computes_a_plain_linear
from .tensors import FLOAT_DTYPES

# What a subclass may define and still be the layer that it derives from.
_HARMLESS = {"__init__", "__repr__", "extra_repr", "reset_parameters"}

FOR_THE_BACKEND = "its weight is a tensor subclass whose codes gemmc does not take"


def kind_of(module: nn.Module) -> type[Converted[Any]]:
    """Returns the kind of converted layer that a module is, or would become."""
    return kind_of_class(type(module))


def is_layer(module: nn.Module) -> bool:
    """Whether gemmc converts such a module. A table counts only once it is converted, since few of them are."""
    return isinstance(module, Converted) or base_of(type(module)) not in (None, nn.Embedding)


def layers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, each) for name, each in model.named_modules() if is_layer(each))


def weights_of(module: nn.Module) -> dict[str, Any]:
    """Returns a layer's weights by name, with None for one that is not a parameter."""
    return {name: module._parameters.get(name) for name in kind_of(module).weight_names(module)}


def why_not_convertible(module: nn.Module) -> str | None:
    """Says why a plain layer cannot be converted, or returns None if it can."""
    base: Any = base_of(type(module))
    if base is not nn.Embedding and not _computes_as_its_base(type(module)):
        return f"{type(module).__name__} is a subclass, which may compute something else"
    forward, kind = base.forward.__wrapped__ if kind_of(module)._holds_stacks else base.forward, kind_of(module)
    is_patched = getattr(forward, "__globals__", {}).get("__name__") != base.__module__
    if is_patched or vars(module).keys() & {"forward", "_conv_forward"}:
        return "its forward has been replaced"
    if getattr(module, "proj_size", 0):
        return "it has a projection"
    if getattr(module, "max_norm", None) is not None:
        return "it rescales its rows as it reads them"
    weights, width = list(weights_of(module).values()), None
    if kind._holds_stacks or base is nn.Embedding:
        names = []
    elif isinstance(module, nn.LSTM):
        names, width = [name for name in module._flat_weights_names if name.startswith("bias")], 4 * module.hidden_size
    else:
        names, width = ["bias"] * (module.bias is not None), getattr(module, "out_channels", None)
    if any(hasattr(each, "__tensor_flatten__") for each in weights):
        return FOR_THE_BACKEND
    is_plain = all(type(each) in (nn.Parameter, PackedWeight) for each in weights)
    if not is_plain or not module._parameters.keys() >= set(names):
        return "its weight or bias is not a plain parameter"
    for weight in weights:
        if weight.dtype not in FLOAT_DTYPES or weight.dtype != weights[0].dtype or weight.layout != torch.strided:
            return f"its weight is {weight.dtype if weight.layout == torch.strided else weight.layout}"
        if weight.ndim != 2 + kind._holds_stacks + len(getattr(module, "kernel_size", ())) or not weight.numel():
            return "its weight is empty"
    expected = weights[0].dtype, (width or weights[0].shape[kind.transposed_groups(module)],)
    biases = map(module._parameters.__getitem__, names)
    return (
        None if all((each.dtype, each.shape) == expected for each in biases) else "its bias does not match its weight"
    )


def _computes_as_its_base(kind: Any) -> bool:
    """Whether it overrides nothing that matters, or only a linear's `forward` with the same sum."""
    base: Any = base_of(kind)
    added = [vars(each) for each in kind.__mro__ if each not in base.__mro__]
    defined = {name for each in added for name, value in each.items() if hasattr(value, "__get__")} - _HARMLESS
    overridden = {name for name in defined if hasattr(base, name) or name in ("weight", "bias")}
    return not overridden or (base is nn.Linear and overridden == {"forward"} and computes_a_plain_linear(kind))
