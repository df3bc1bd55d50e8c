"""`gemmc.torch.report`."""

import math
from typing import Any

from torch import nn

from ..explain import spell_bytes
from ..tables import aligned
from .blocks import Fused, is_block, why_not_fused
from .conversion import LEFT_ALONE, require_module
from .converted import Converted
from .kinds import layers_of, why_not_convertible

_NOT_CALLED = "optimize has not been called"


def report(model: nn.Module) -> str:
    """A table of the layers: each one's scheme, size and quantization error, or why it was left alone."""
    require_module("report", model)
    rows, sizes = [["layer", "N x K", "size", "error", "scheme"]], []
    for name, module in layers_of(model):
        if isinstance(module, Converted):
            sizes.append(held := module._current().nbytes)
            error = "-" if module._error is None else f"{module._error:.2%}"
            is_tied = not module._parameters.keys().isdisjoint(module._shapes)
            scheme = module._description() + "; tied, so its floats are kept" * is_tied
        else:
            reason = getattr(module, LEFT_ALONE, None) or why_not_convertible(module) or _NOT_CALLED
            weights = (each for key, each in module.named_parameters() if not key.startswith("bias"))
            held, error, scheme = (
                sum(each.nbytes for each in weights if not nn.parameter.is_lazy(each)),
                "-",
                f"left alone: {reason}",
            )
        rows.append([name or "(the model)", "x".join(map(str, _shape_of(module))), spell_bytes(held), error, scheme])
    summary = f"{len(sizes)} of {len(rows) - 1} layers are converted, and their weights take {spell_bytes(sum(sizes))}."
    legend = "The error is the weights' relative distance from the floats."
    return "\n".join([*aligned(rows, "<>>><"), summary, legend, *_about_blocks(model)])


def _about_blocks(model: nn.Module) -> list[str]:
    reasons = {
        name: why_not_fused(each) if isinstance(each, Fused) else getattr(each, LEFT_ALONE, _NOT_CALLED)
        for name, each in model.named_modules()
        if is_block(each)
    }
    apart = [f"{name or 'The model'} is not fused: {reason}" for name, reason in reasons.items() if reason]
    return [f"{len(reasons) - len(apart)} of {len(reasons)} blocks are fused.", *apart] if reasons else []


def _shape_of(module: Any) -> tuple[int, int]:
    """As a GEMM. An LSTM's is that of its first layer, with the input and the state side by side."""
    if hasattr(module, "hidden_size"):
        return 4 * module.hidden_size, module.input_size + module.hidden_size
    if hasattr(module, "kernel_size"):
        return module.out_channels, module.in_channels // module.groups * math.prod(module.kernel_size)
    return (module.out_features, module.in_features) if hasattr(module, "in_features") else (module.nf, module.nx)
