"""`gemmc.torch.report`."""

from torch import nn

from ..explain import spell_bytes
from ..tables import aligned
from .conversion import LEFT_ALONE, linear_layers, require_module, why_not_convertible
from .linear import Linear


def report(model: nn.Module) -> str:
    """A table of the linear layers: each one's scheme, size and quantization error, or why it was left alone."""
    require_module("report", model)
    rows, sizes, total = [["layer", "N x K", "size", "error", "scheme"]], [], 0
    for name, module in linear_layers(model):
        total += 1
        if isinstance(module, Linear):
            packed = module._current()
            error = "-" if module._error is None else f"{module._error:.2%}"
            scheme = module._description() + "; tied, so its floats are kept" * ("weight" in module._parameters)
            rows.append([name or "(the model)", f"{packed.n}x{packed.k}", spell_bytes(packed.nbytes), error, scheme])
            sizes.append(packed.nbytes)
            continue
        n, k = (module.out_features, module.in_features) if isinstance(module, nn.Linear) else (module.nf, module.nx)
        reason = getattr(module, LEFT_ALONE, None) or why_not_convertible(module) or "optimize has not been called"
        held = sum(
            each.nbytes for key, each in module.named_parameters() if key != "bias" and not nn.parameter.is_lazy(each)
        )
        rows.append([name or "(the model)", f"{n}x{k}", spell_bytes(held), "-", f"left alone: {reason}"])
    summary = f"{len(sizes)} of {total} linear layers are converted, and their weights take {spell_bytes(sum(sizes))}."
    return "\n".join([*aligned(rows, "<>>><"), summary, "The error is the weights' relative distance from the floats."])
