"""Which of PyTorch's modules gemmc converts, and into what."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .converted import Converted
from .convolution import Conv
from .linear import Linear
from .recurrent import LSTM
from .tensors import FLOAT_DTYPES

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_KINDS: dict[type, type[Converted[Any]]] = {nn.Linear: Linear, nn.LSTM: LSTM, **dict.fromkeys(_CONVOLUTIONS, Conv)}


def kind_of(module: nn.Module) -> type[Converted[Any]] | None:
    """What it is, or would become."""
    if _is_conv1d(module):
        return Linear
    return next((ours for theirs, ours in _KINDS.items() if isinstance(module, theirs | ours)), None)


def layers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, each) for name, each in model.named_modules() if kind_of(each))


def weights_of(module: nn.Module) -> dict[str, Any]:
    """Of one that is not converted. A weight that is not a parameter is None."""
    names = (
        [name for name in module._flat_weights_names if name.startswith("weight")]
        if isinstance(module, nn.LSTM)
        else ["weight"]
    )
    return {name: module._parameters.get(name) for name in names}


def why_not_convertible(module: nn.Module) -> str | None:
    if type(module) not in _KINDS and not _is_conv1d(module):
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    if getattr(module, "proj_size", 0):
        return "it has a projection"
    weights = list(weights_of(module).values())
    if isinstance(module, nn.LSTM):
        names, width = [name for name in module._flat_weights_names if name.startswith("bias")], 4 * module.hidden_size
    else:
        names, width = ["bias"] * (module.bias is not None), getattr(module, "out_channels", None)
    if any(type(each) is not nn.Parameter for each in weights) or not module._parameters.keys() >= set(names):
        return "its weight or bias is not a plain parameter"
    for weight in weights:
        if weight.dtype not in FLOAT_DTYPES or weight.dtype != weights[0].dtype or weight.layout != torch.strided:
            return f"its weight is {weight.dtype if weight.layout == torch.strided else weight.layout}"
        if weight.ndim != 2 + len(getattr(module, "kernel_size", ())) or not weight.numel():
            return "its weight is empty"
    expected = weights[0].dtype, (width or weights[0].shape[_is_conv1d(module)],)
    biases = map(module._parameters.__getitem__, names)
    return (
        None if all((each.dtype, each.shape) == expected for each in biases) else "its bias does not match its weight"
    )


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, known without importing Transformers."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
