"""Opens layers that were pickled in format 1, when they stood in for PyTorch's and held their weights themselves."""

from typing import Any

from torch import nn

from ..storage.stored import FORMAT, State
from .lstm_weights import weight_shapes
from .matrix import WeightMatrix
from .parameter import PackedWeight
from .state import take_parts
from .store import Store


def upgrade_layer(kind: str, state: State) -> tuple[type, State]:
    """Returns the class that the layer was converted from, and its state in today's format.

    `kind` is the class that the pickle names: "Linear", "Conv" or "LSTM".
    """
    module, tensors, is_transposed = dict(state["module"]), dict(state["weights"]), state["transposed"]
    original, shapes = _class_and_shapes(kind, module, is_transposed)
    groups = is_transposed * module.get("groups", 1)
    has_channels_last, weights = module.pop("_has_channels_last", False), {}
    for name, shape in shapes.items():
        if name in module["_parameters"]:
            continue
        parts = {"floats": tensors[name]} if name in tensors else take_parts(tensors, name)
        layout = shape, state["dtype"], has_channels_last, groups
        described = {"layout": layout, "scheme": state["scheme"], "error": state["error"]}
        weights[name] = PackedWeight(Store(WeightMatrix.from_state({"format": FORMAT, "tensors": parts, **described})))
    parameters = weights | module["_parameters"]
    order = module.get("_flat_weights_names", ["weight"])
    module["_parameters"] = {name: parameters[name] for name in order} | parameters
    if original is nn.LSTM:
        module["_flat_weights"] = [parameters[name] for name in order]
    return original, {"module": module, "scheme": state["scheme"], "copies": {}}


def _class_and_shapes(kind: str, module: dict[str, Any], is_transposed: bool) -> tuple[Any, dict[str, tuple[int, ...]]]:
    order = -1 if is_transposed else 1
    if kind == "LSTM":
        return nn.LSTM, weight_shapes(module)
    if kind == "Conv":
        first, second = (module["out_channels"], module["in_channels"])[::order]
        original = getattr(nn, f"Conv{'Transpose' * is_transposed}{len(module['kernel_size'])}d")
        return original, {"weight": (first, second // module["groups"], *module["kernel_size"])}
    shapes = {"weight": (module["out_features"], module["in_features"])[::order]}
    if not is_transposed:
        return nn.Linear, shapes
    from transformers.pytorch_utils import Conv1D

    return Conv1D, shapes
