"""`gemmc.torch.optimize`."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn

from ..passes.support.errors import Error
from ..progress import progress_bar
from ..weights import QuantizedWeight
from .blocks import Fused, fuse, is_block, unfuse
from .converted import Converted
from .heap import return_freed_memory, reuse_freed_activations
from .kinds import kind_of, layers_of, weights_of, why_not_convertible
from .linear import Linear
from .scheme import Scheme, UnfitWeights
from .stamps import is_mapped_from_file

Model = TypeVar("Model", bound=nn.Module)

LEFT_ALONE = "_gemmc_left_alone"  # on a module: why


def optimize(
    model: Model,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Converts the model's linear layers, convolutions and LSTMs in place, for inference on the CPU, and returns it.

    It also fuses the blocks of the transformers that it knows.
    `weights` is None (as they are), "bf16", "f16", "int8", "int4" or "fp8". `activations` is None, "int8" or
    "int8-block". `skip` has patterns of module names, such as "lm_head" or "layers.0.*".
    """
    require_module("optimize", model)
    scheme, chosen = Scheme.checked(weights, activations, group_size), chosen_layers(model, skip)
    for name, module in chosen.items():
        if devices := [each.device for each in weights_of(module).values() if not each.is_cpu]:
            raise Error(f"{name or 'the model'} is on {devices[0]}; gemmc converts models on the CPU")
    _let_go_of_files(model, chosen.values())
    owners = Counter(each.const_data_ptr() for each in _tensors_of(model))
    for module in with_progress(chosen.values(), "converting"):
        tied = [name for name, each in weights_of(module).items() if owners[each.const_data_ptr()] > 1]
        convert(module, scheme, next(iter(weights_of(module).values())).dtype, tied, {})
    fuse_and_pack(model)
    return model


def fuse_and_pack(model: nn.Module) -> None:
    """A block comes before its layers, and packs their weights for itself."""
    blocks = [each for each in model.modules() if is_block(each) and LEFT_ALONE not in vars(each)]
    inner = {layer for block in blocks for layer in block.modules()}
    rest = [each for each in model.modules() if isinstance(each, Linear) and each not in inner]
    for module in with_progress([*blocks, *rest], "compiling"):
        if is_block(module):
            fuse(module)
        for layer in module.modules():
            if isinstance(layer, Linear) and not (packed := layer._current()).is_packed:
                packed.layer()
    reuse_freed_activations()


def convert(
    module: nn.Module, scheme: Scheme, dtype: torch.dtype, tied: Collection[str], codes: Mapping[str, QuantizedWeight]
) -> None:
    """Weights that the scheme cannot hold leave the module as it is."""
    kind = kind_of(module)
    assert kind is not None
    try:
        kind.take_over(module, scheme, dtype, tied, codes)
    except UnfitWeights as error:
        warnings.warn(f"gemmc leaves a layer as it is: {error}; see gemmc.torch.report(model)", stacklevel=3)
        setattr(module, LEFT_ALONE, str(error))


def require_module(caller: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")


def with_progress(layers: Iterable[Any], doing: str) -> Iterator[Any]:
    for layer in progress_bar(layers, f"gemmc: {doing}", unit="layer"):
        yield layer
        return_freed_memory()


def chosen_layers(model: nn.Module, skip: Any) -> dict[str, nn.Module]:
    """By name. It notes on each of the others why it is left alone."""
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"skip must be patterns of module names, such as ['lm_head', '*.mlp'], not {skip!r:.60}")
    named, skipped = list(model.named_modules(remove_duplicate=False)), dict[nn.Module, str]()
    for pattern in patterns:
        matches = [module for name, module in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        skipped |= dict.fromkeys(matches, f"skipped by {pattern!r}")
        if not matches:
            warnings.warn(f"skip has {pattern!r}, which matches no module's name", stacklevel=3)
    for block in filter(is_block, model.modules()):
        vars(block).pop(LEFT_ALONE, None)
        is_bypassed = "forward" in vars(block) and not isinstance(block, Fused)
        reasons = [skipped[each] for each in block.modules() if each in skipped]
        if reason := "its forward has been replaced" if is_bypassed else next(iter(reasons), None):
            unfuse(block)
            setattr(block, LEFT_ALONE, reason)
    chosen = {}
    for name, module in layers_of(model):
        if isinstance(module, Converted):
            continue
        vars(module).pop(LEFT_ALONE, None)
        if reason := skipped.get(module) or why_not_convertible(module):
            setattr(module, LEFT_ALONE, reason)
        else:
            chosen[name] = module
    return chosen


def _let_go_of_files(model: nn.Module, chosen: Iterable[nn.Module]) -> None:
    """A mapped file stays in memory, the floats in it included, for as long as any tensor lies in it."""
    kept = Counter(_tensors_of(model)) - Counter(each for module in chosen for each in weights_of(module).values())
    aliases = Counter(each.untyped_storage() for each in set(_tensors_of(model)))
    for tensor in kept:
        if aliases[tensor.untyped_storage()] == 1 and is_mapped_from_file(tensor):
            tensor.data = tensor.data.clone()


def _tensors_of(model: nn.Module) -> Iterator[Any]:
    """The plain ones on the CPU, once for each module that holds it."""
    for module in model.modules():
        yield from filter(_is_plain, (*module._parameters.values(), *module._buffers.values(), *vars(module).values()))


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
