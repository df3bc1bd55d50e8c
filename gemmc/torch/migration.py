"""Opens layers that were pickled in format 1, when they stood in for PyTorch's and held their weights themselves."""

from typing import Any

from torch import nn

from ..storage.stored import FORMAT, State
from .converted import Converted, converted_class
from .convolution import Conv
from .matrix import Matrix
from .parameter import PackedWeight
from .recurrent import LSTM, weight_shapes
from .state import take_parts
from .store import Store


def upgrade_layer(layer: Any, state: State) -> State:
    """Gives the layer the class that it was converted from, and returns its state in today's format."""
    module, tensors, is_transposed = dict(state["module"]), dict(state["weights"]), state["transposed"]
    original, shapes = _class_and_shapes(layer, module, is_transposed)
    groups = is_transposed * module.get("groups", 1)
    has_channels_last, weights = module.pop("_has_channels_last", False), {}
    for name, shape in shapes.items():
        if name in module["_parameters"]:
            continue
        parts = {"floats": tensors[name]} if name in tensors else take_parts(tensors, name)
        layout = shape, state["dtype"], has_channels_last, groups
        described = {"layout": layout, "scheme": state["scheme"], "error": state["error"]}
        weights[name] = PackedWeight(Store(Matrix.from_state({"format": FORMAT, "tensors": parts, **described})))
    parameters = weights | module["_parameters"]
    order = module.get("_flat_weights_names", ["weight"])
    module["_parameters"] = {name: parameters[name] for name in order} | parameters
    if original is nn.LSTM:
        module["_flat_weights"] = [parameters[name] for name in order]
    layer.__class__ = converted_class(layer.__class__, original)
    return {"module": module, "scheme": state["scheme"], "copies": {}}


def _class_and_shapes(
    layer: Converted[Any], module: dict[str, Any], is_transposed: bool
) -> tuple[Any, dict[str, tuple[int, ...]]]:
    order = -1 if is_transposed else 1
    if isinstance(layer, LSTM):
        return nn.LSTM, weight_shapes(module)
    if isinstance(layer, Conv):
        first, second = (module["out_channels"], module["in_channels"])[::order]
        original = getattr(nn, f"Conv{'Transpose' * is_transposed}{len(module['kernel_size'])}d")
        return original, {"weight": (first, second // module["groups"], *module["kernel_size"])}
    shapes = {"weight": (module["out_features"], module["in_features"])[::order]}
    if not is_transposed:
        return nn.Linear, shapes
    from transformers.pytorch_utils import Conv1D

    return Conv1D, shapes
