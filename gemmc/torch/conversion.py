"""`gemmc.torch.optimize`."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn
from tqdm import tqdm

from ..passes.support.errors import Error
from .heap import return_freed_memory
from .linear import Linear
from .scheme import Scheme
from .stamps import is_mapped_from_file
from .tensors import FLOAT_DTYPES

Model = TypeVar("Model", bound=nn.Module)

LEFT_ALONE = "_gemmc_left_alone"  # on a module: why


def optimize(
    model: Model,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Converts the model's `nn.Linear` and `Conv1D` layers in place, for inference on the CPU, and returns it.

    `weights` is None (as they are), "bf16", "f16", "int8", "int4" or "fp8". `activations` is None, "int8" or
    "int8-block". `skip` has patterns of module names, such as "lm_head" or "layers.0.*".
    """
    require_module("optimize", model)
    scheme, chosen = Scheme.checked(weights, activations, group_size), chosen_layers(model, skip)
    for name, module in chosen.items():
        if not module.weight.is_cpu:
            raise Error(f"{name or 'the model'} is on {module.weight.device}; gemmc converts models on the CPU")
    _let_go_of_files(model, chosen.values())
    owners = Counter(each.const_data_ptr() for each in _tensors_of(model))
    for module in with_progress(chosen.values()):
        floats = module.weight if isinstance(module, nn.Linear) else module.weight.T
        try:
            rounded = scheme.apply(floats)
        except Error as error:
            warnings.warn(f"gemmc leaves a layer as it is: {error}; see gemmc.torch.report(model)", stacklevel=2)
            setattr(module, LEFT_ALONE, str(error))
            continue
        Linear.take_over(module, scheme, *rounded, floats.dtype, is_tied=owners[floats.const_data_ptr()] > 1)
    return model


def require_module(caller: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")


def with_progress(layers: Iterable[Any]) -> Iterator[Any]:
    for layer in tqdm(layers, "gemmc: compiling", unit="layer", leave=False, disable=not sys.stderr):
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
    chosen = {}
    for name, module in linear_layers(model):
        if isinstance(module, Linear):
            continue
        vars(module).pop(LEFT_ALONE, None)
        if reason := skipped.get(module) or why_not_convertible(module):
            setattr(module, LEFT_ALONE, reason)
        else:
            chosen[name] = module
    return chosen


def linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    named = model.named_modules()
    return ((name, each) for name, each in named if isinstance(each, nn.Linear | Linear) or _is_conv1d(each))


def why_not_convertible(module: nn.Module) -> str | None:
    if type(module) is not nn.Linear and not _is_conv1d(module):
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if "forward" in vars(module):
        return "its forward has been replaced"
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias", module.bias)
    if type(weight) is not nn.Parameter or (bias is not None and "bias" not in module._parameters):
        return "its weight or bias is not a plain parameter"
    if weight.dtype not in FLOAT_DTYPES or weight.layout != torch.strided:
        return f"its weight is {weight.dtype if weight.layout == torch.strided else weight.layout}"
    if weight.ndim != 2 or not weight.numel():
        return "its weight is empty"
    expected = weight.dtype, (weight.shape[not isinstance(module, nn.Linear)],)
    return None if bias is None or (bias.dtype, bias.shape) == expected else "its bias does not match its weight"


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, known without importing Transformers."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _let_go_of_files(model: nn.Module, chosen: Iterable[nn.Module]) -> None:
    """A mapped file stays in memory, the floats in it included, for as long as any tensor lies in it."""
    kept = Counter(_tensors_of(model)) - Counter(module.weight for module in chosen)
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
