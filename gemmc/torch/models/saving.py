"""Has `save_pretrained` write how a model was converted."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..converted import Converted
from ..parameter import PackedWeight
from ..tensors import DTYPES
from .description import METHOD, Description


def with_description(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method of all models, since `optimize` may have been given only a part of the one that is saved.

    A quantizer's own hook would not do: Transformers then drops a state dict that the caller gives.
    """
    signature = inspect.signature(save_pretrained)

    @functools.wraps(save_pretrained)
    def save(model: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = vars(model.config).get("quantization_config")
        if isinstance(earlier, dict) and earlier.get("quant_method") == METHOD:  # of the folder that it was read from
            del model.config.quantization_config
        elif earlier:
            return save_pretrained(model, *args, **kwargs)
        if not any(isinstance(each, Converted) for each in model.modules()):
            return save_pretrained(model, *args, **kwargs)
        call = signature.bind(model, *args, **kwargs)
        is_own = call.arguments.get("state_dict") is None
        if is_own:
            call.arguments["state_dict"] = _compact_state(model)
        if has_codes := any(name.endswith("_codes") for name in call.arguments["state_dict"]):
            call.arguments["save_original_format"] = False  # codes cannot be joined or split as floats are
        try:
            if (is_own or has_codes) and (description := Description.of(model)).is_needed_for(model):
                model.config.quantization_config = description.to_settings()
            return save_pretrained(*call.args, **call.kwargs)
        finally:
            vars(model.config).pop("quantization_config", None)  # other models may share the configuration

    return save


def _compact_state(model: Any) -> dict[str, Tensor]:
    """Returns the model's state dict, with weights that are packed in 16 bits kept in 16 bits."""
    state = model.state_dict()
    for name, weight in model.named_parameters():
        if type(weight) is PackedWeight and (held := weight.store.settle().scheme.weights) in ("bf16", "f16"):
            state[name] = weight.store.matrix.floats().to(DTYPES[held])
    return state
