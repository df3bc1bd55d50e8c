"""`gemmc.torch.report`."""

import math
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ...process.tables import aligned
from ...runtime.explain import spell_bytes
from ..converted import Converted
from ..kinds import kind_of, layers_of
from ..parameter import PackedWeight
from .choice import LEFT_ALONE, left_alone
from .conversion import require_module
from .fusion import about_fusion

Take = Callable[[Iterable[Any]], int]

NOTES = "_gemmc_notes"  # on a model: sentences about how its files were read

_NOT_CALLED = "optimize has not been called on it"


class _Row(NamedTuple):
    name: str
    shape: Sequence[int]
    size: int
    scheme: str
    error: float | None = None
    is_converted: bool = False

    def cells(self) -> list[str]:
        error = "-" if self.error is None else f"{self.error:.2%}"
        return [self.name or "(the model)", "x".join(map(str, self.shape)), spell_bytes(self.size), error, self.scheme]


def report(model: nn.Module) -> str:
    """Returns a table of the parameters: each layer's scheme, size and quantization error, and what was left alone."""
    require_module("report", model)
    sizes, reasons = {id(each): _bytes_in(each) for each in model.parameters()}, left_alone(model, {})

    def take(parameters: Iterable[Any]) -> int:
        """Returns the bytes of those parameters that have not been counted yet."""
        return sum(sizes.pop(id(each), 0) for each in parameters)

    layers = [_row_of(name, layer, reasons.get(layer), take) for name, layer in layers_of(model)]
    rows = [*layers, *_other_rows(model, sizes, take)]
    converted, others = ([row.size for row in rows if row.is_converted is each] for each in (True, False))
    return "\n".join(
        [
            *aligned([["name", "shape", "size", "error", "scheme"], *map(_Row.cells, rows)], "<>>><"),
            f"{len(converted)} of {len(layers)} layers are converted, and their weights take "
            f"{spell_bytes(sum(converted))}. The other parameters take {spell_bytes(sum(others))}.",
            "A layer's shape is N x K. The error is its weights' relative distance from the floats.",
            *(note for each in model.modules() for note in vars(each).get(NOTES, ())),
            *about_fusion(model),
            *_about_the_backend(model),
        ]
    )


def _row_of(name: str, layer: nn.Module, reason: str | None, take: Take) -> _Row:
    """Returns a layer's row of the report. The floats of a converted layer's plain parameter get a row of their own."""
    if not isinstance(layer, Converted) or not (matrices := layer._matrices()):
        reason = getattr(layer, LEFT_ALONE, None) or reason or _NOT_CALLED
        reason = "its weight is no longer a plain parameter" if isinstance(layer, Converted) else reason
        size = take(each for key, each in layer.named_parameters() if not key.startswith("bias"))
        return _Row(name, _shape_of(layer), size, f"left alone: {reason}")
    packed = {key: each for key in matrices if type(each := layer._parameters[key]) is PackedWeight}
    copies = [matrix.nbytes for key, matrix in matrices.items() if key not in packed]
    scheme = layer._description() + "; tied or replaced, so its floats are kept" * bool(copies)
    error = max((each.error for each in matrices.values() if each.error is not None), default=None)
    return _Row(name, _shape_of(layer), take(packed.values()) + sum(copies), scheme, error, is_converted=True)


def _other_rows(model: nn.Module, left: Container[int], take: Take) -> Iterator[_Row]:
    for name, tensor in model.named_parameters():
        if id(tensor) in left and not nn.parameter.is_lazy(tensor) and tensor.ndim > 1:
            owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
            held = f"{str(tensor.dtype).removeprefix('torch.')}, in {owner}"
            yield _Row(name, tensor.shape, take([tensor]), f"not converted: {held}")
    if size := take(model.parameters()):
        yield _Row("(biases, norms and other vectors)", (), size, "not converted")


def bytes_of(model: nn.Module) -> int:
    """Returns the bytes that a model's parameters take, as they are held."""
    return sum(map(_bytes_in, model.parameters()))


def _bytes_in(tensor: Any) -> int:
    if type(tensor) is PackedWeight:
        return tensor.store.settle().nbytes + tensor.store.lent_bytes
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_bytes_in(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.itemsize


def _about_the_backend(model: nn.Module) -> list[str]:
    backend = sys.modules.get("gemmc.torch.backend")  # importing it would import Dynamo
    return backend.lines_about(model) if backend else []


def _shape_of(module: Any) -> Sequence[int]:
    """Returns a layer's N and K as a GEMM. An LSTM's are its first layer's, with the input and state side by side."""
    if isinstance(module, nn.LSTM):
        return 4 * module.hidden_size, module.input_size + module.hidden_size
    if isinstance(module, nn.Embedding):
        return module.weight.shape
    if (kind := kind_of(module))._holds_stacks:
        count, *sides = getattr(module, kind.weight_names(module)[0]).shape
        return count, *sides[:: -1 if kind.transposed_groups(module) else 1]
    if hasattr(module, "kernel_size"):
        return module.out_channels, module.in_channels // module.groups * math.prod(module.kernel_size)
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else (module.nf, module.nx)
