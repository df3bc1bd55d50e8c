"""Which of a model's layers are to be converted, and why the others are not."""

import warnings
from collections.abc import Iterator

from torch import nn

from ...weights.precision import is_skipped_by
from ..converted import COPIES_ARE_PLAIN, Converted
from ..kinds import layers_of, why_not_convertible
from .tables import tables_of

LEFT_ALONE = "_gemmc_left_alone"  # on a module: why

Reasons = dict[nn.Module, str]


def skipped_by(patterns: list[str], model: nn.Module) -> Reasons:
    """Returns the modules that the patterns match, and their children, each with the reason to report."""
    named, skipped = list(model.named_modules(remove_duplicate=False)), Reasons()
    for pattern in patterns:
        matches = [module for name, module in named if is_skipped_by(pattern, name)]
        skipped |= dict.fromkeys(matches, f"skipped by {pattern!r}")
        if not matches:
            warnings.warn(f"skip has {pattern!r}, which matches no module's name", stacklevel=3)
    return skipped


def left_alone(model: nn.Module, skipped: Reasons) -> Reasons:
    """Returns the layers that are not to be converted, each with the reason."""
    kept, reasons = dict(_kept_by_their_owners(model)) | skipped, Reasons()
    for _, layer in (*layers_of(model), *tables_of(model)):
        if reason := kept.get(layer) or (not isinstance(layer, Converted) and why_not_convertible(layer)):
            reasons[layer] = reason
    return reasons


def _kept_by_their_owners(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields the layers whose owners read or store their weights themselves, each with the reason.

    It recognizes the owners without importing them.
    """
    for owner in model.modules():
        if isinstance(owner, nn.MultiheadAttention):
            yield owner.out_proj, "nn.MultiheadAttention never calls it"
        parts = [getattr(owner, name, None) for name in getattr(type(owner), "adapter_layer_names", ())]
        if type(owner).__module__.startswith("peft."):
            parts.append(owner._modules.get("prompt_encoder"))
        for part in parts:
            if isinstance(part, nn.Module):
                yield from ((each, "it is part of a PEFT adapter") for each in part.modules())
        if type(owner).__module__.startswith("sentence_transformers."):
            yield from ((each, "Sentence Transformers saves and loads it as floats") for each in owner.children())


def _keep_adapters_plain(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    """Marks layers so that their copies are plain. An adapter that replaces a whole module starts from a copy of it."""
    if name == "original_module" and module is not None and hasattr(type(owner), "adapter_layer_names"):
        for layer in module.modules():
            if isinstance(layer, Converted):
                setattr(layer, COPIES_ARE_PLAIN, True)


nn.modules.module.register_module_module_registration_hook(_keep_adapters_plain)
