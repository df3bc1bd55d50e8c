"""`gemmc.torch.optimize`."""

import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ...passes.core.errors import Error, InternalError
from ...process.progress import progress_bar
from ...weights.precision import Precision, checked_patterns
from ...weights.quantized import QuantizedWeight
from ..calls import PLAIN
from ..converted import Converted
from ..convolution import Conv
from ..experts import Experts
from ..kinds import FOR_THE_BACKEND, is_layer, layers_of, weights_of
from ..linear import Linear
from ..parameter import PackedWeight
from ..takeover import convert
from ..tracing import fuse, unfuse
from .choice import LEFT_ALONE, Reasons, left_alone, skipped_by
from .generation import seal_caches
from .heap import return_freed_memory, reuse_freed_activations
from .mixing import mixed
from .tables import holders_of, share_codes, tables_of
from .torchao_weights import adopt_torchao_weights, has_torchao_weights

Model = TypeVar("Model", bound=nn.Module)

_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) rw-p \S+ \S+ [1-9]", re.MULTILINE)  # a line of /proc/self/maps with an inode


def optimize(
    model: Model,
    weights: str | None = None,
    activations: str | None = None,
    group_size: int | None = None,
    skip: str | Iterable[str] = (),
) -> Model:
    """Converts the model's linear layers, experts, convolutions and LSTMs in place, for the CPU, and returns it.

    It also fuses the modules that hold them, by tracing each at its first call. `weights` is None (as they are),
    "bf16", "f16", or a quantized scheme such as "int8", "int4", "fp8" or "nf4", which embedding tables take too.
    `activations` is None, "int8" or "int8-block". `skip` has patterns of module names, such as "lm_head" or "*.mlp".
    With no `group_size`, "int4" gives more bits to a language model's head, tables and most sensitive layers.
    """
    require_module("optimize", model)
    scheme = Precision.checked(weights, activations, group_size, has_codes=has_torchao_weights(model))
    adopt_torchao_weights(model, skipped := skipped_by(checked_patterns(skip), model))
    reasons = left_alone(model, skipped)
    chosen = {name: layer for name, layer in layers_of(model) if layer not in reasons}
    chosen |= {name: table for name, table in tables_of(model) if scheme.is_quantized and table not in reasons}
    for name, layer in chosen.items():
        if devices := [each.device for each in weights_of(layer).values() if each is not None and not each.is_cpu]:
            raise Error(f"{name or 'the model'} is on {devices[0]}; gemmc converts models on the CPU")
    schemes = mixed(model, dict.fromkeys(chosen.values(), scheme))
    convert_model(
        model, {layer: schemes[layer] for layer in _still_open_to(scheme, chosen, schemes)}, reasons, skipped, {}
    )
    return model


def _still_open_to(
    scheme: Precision, chosen: Mapping[str, nn.Module], schemes: Mapping[nn.Module, Precision]
) -> list[nn.Module]:
    """Returns the layers that can take the precision. One that was rounded before has lost the floats to round anew."""
    new = [layer for layer in chosen.values() if not isinstance(layer, Converted)]
    if scheme.weights is None:
        return new
    rounded = {name: layer for name, layer in chosen.items() if _is_rounded_otherwise(layer, schemes[layer])}
    if not rounded:
        return list(chosen.values())
    name, layer = next(iter(rounded.items()))
    others = f" and {len(rounded) - 1} more" * (len(rounded) > 1)
    message = (
        f"the weights of {name or 'the layer'}{others} are rounded already ({layer._description()}), and their floats "
        f"are gone; for weights={scheme.weights!r} load the model again, or name those layers in `skip`"
    )
    if not new:
        raise Error(message)
    warnings.warn(f"gemmc converts only the other layers: {message}", stacklevel=3)
    return new


def _is_rounded_otherwise(layer: nn.Module, scheme: Precision) -> bool:
    held = [each.store.settle() for each in weights_of(layer).values() if type(each) is PackedWeight]
    return isinstance(layer, Converted) and any(each.is_rounded and not each.is_in(scheme) for each in held)


def convert_model(
    model: nn.Module,
    schemes: Mapping[nn.Module, Precision],
    reasons: Reasons,
    skipped: Reasons,
    codes: Mapping[nn.Parameter, QuantizedWeight],
) -> None:
    """Converts the layers that have a scheme, and fuses the modules that have nothing `skipped` in them.

    `codes` are a file's own, for parameters that are shared and so were given their floats.
    """
    for module in model.modules():
        vars(module).pop(LEFT_ALONE, None)
        if (reason := reasons.get(module) or skipped.get(module)) and not isinstance(module, Converted):
            setattr(module, LEFT_ALONE, reason)
    _let_go_of_files(model, schemes)
    owners, holders = Counter(map(torch.Tensor.const_data_ptr, _tensors_of(model))), holders_of(model)

    def keeps_floats(weight: Any) -> bool:
        """Whether a module that is not converted, or that is to hold it in another way, has the same memory."""
        count, tied = owners[weight.const_data_ptr()] if type(weight) is nn.Parameter else 0, holders[id(weight)]
        return count > 1 and not (count == len(tied) and share_codes(tied, schemes))

    shared = {layer: [name for name, each in weights_of(layer).items() if keeps_floats(each)] for layer in schemes}
    for layer in with_progress(
        [each for each in schemes if not (shared[each] and isinstance(each, nn.Embedding))], "converting"
    ):
        try:
            convert(layer, schemes[layer], shared[layer], codes)
        except InternalError:
            raise
        except Error as error:
            warnings.warn(f"gemmc leaves a layer as it is: {error}; see gemmc.torch.report(model)", stacklevel=3)
            setattr(layer, LEFT_ALONE, str(error))
    _fuse_and_pack(model, skipped)
    seal_caches(model)
    if not any(isinstance(each, Converted) for each in model.modules()):
        warnings.warn(_advice(reasons), stacklevel=3)


def _advice(reasons: Reasons) -> str:
    backend = 'torch.compile(model, backend="gemmc")'
    if FOR_THE_BACKEND in reasons.values():
        return f"gemmc converted nothing, since the model is quantized by tensor subclasses; use {backend}"
    return f"gemmc converted nothing; gemmc.torch.report(model) says why, and {backend} takes products of any kind"


def _fuse_and_pack(model: nn.Module, skipped: Reasons) -> None:
    """Fuses the modules that hold converted layers, and compiles the layers that are in none."""
    inner = set[nn.Module]()
    for module in model.modules():
        parts = list(module.modules())
        has_code = type(module).forward is not nn.Module.forward and not is_layer(module)
        if (
            has_code
            and skipped.keys().isdisjoint(parts)
            and any(isinstance(each, Linear | Conv | Experts) for each in parts)
        ):
            fuse(module)
            inner.update(parts)
        else:
            unfuse(module)
    for layer in with_progress(
        [each for each in model.modules() if isinstance(each, Linear | Conv) and each not in inner], "compiling"
    ):
        if layer._matrices():
            layer._current().layer()
    reuse_freed_activations()


def require_module(caller: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"{caller} takes a torch.nn.Module, not {type(model).__name__}")


def with_progress(layers: Iterable[Any], doing: str) -> Iterator[Any]:
    for layer in progress_bar(layers, f"gemmc: {doing}", unit="layer"):
        yield layer
        return_freed_memory()


def _let_go_of_files(model: nn.Module, chosen: Iterable[nn.Module]) -> None:
    """Copies the tensors that are not converted out of any mapped file.

    A mapped file stays in memory, the floats in it included, for as long as any tensor lies in it.
    """
    held = Counter(map(id, _tensors_of(model)))
    kept = held - Counter(id(each) for layer in chosen for each in weights_of(layer).values())
    tensors = {id(each): each for each in _tensors_of(model)}
    aliases = Counter(each.untyped_storage() for each in tensors.values())
    for tensor in map(tensors.__getitem__, kept):
        if aliases[tensor.untyped_storage()] == 1 and _is_mapped_from_file(tensor):
            tensor.data = tensor.data.clone()


def _is_mapped_from_file(tensor: torch.Tensor) -> bool:
    """Whether a tensor is in a private mapping, as safetensors and `torch.load(mmap=True)` leave it. Only on Linux."""
    if tensor.untyped_storage().resizable() or sys.platform != "linux":
        return False
    address, mappings = tensor.const_data_ptr(), _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes())
    return any(int(start, 16) <= address < int(end, 16) for start, end in mappings)


def _tensors_of(model: nn.Module) -> Iterator[Any]:
    """Yields a model's plain tensors on the CPU, each once for every module that holds it."""
    for module in model.modules():
        yield from filter(_is_plain, (*module._parameters.values(), *module._buffers.values(), *vars(module).values()))


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in PLAIN and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
