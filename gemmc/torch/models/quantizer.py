"""gemmc as a quantization method of Transformers, through which it loads converted models."""

import copy
from typing import Any, Self

import torch
from transformers.core_model_loading import ConversionOps
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...passes.core.errors import Error
from .description import METHOD, Description
from .heads import Peek
from .loading import Loading
from .saving import with_description


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """gemmc's `quantization_config`, read from a folder or made by `gemmc.torch.from_pretrained`.

    `finishes` is false for the latter, which completes the loading itself.
    """

    def __init__(
        self, description: Description, skip: list[str], has_parts: bool, finishes: bool, peek: Peek | None = None
    ) -> None:
        self.quant_method, self.description, self.skip = METHOD, description, skip
        self.has_parts, self.finishes, self.peek = has_parts, finishes, peek

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        return cls(Description.from_settings(settings), [], has_parts=True, finishes=True)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self.description.to_settings())


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    loading: Loading

    def __init__(self, config: Config, **_: Any) -> None:
        super().__init__(config, pre_quantized=config.has_parts)

    def update_device_map(self, device_map: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        if any(str(each) not in ("None", "cpu", "auto") for each in places):
            raise Error(f"a model that gemmc has converted runs only on the CPU, but device_map is {device_map!r:.80}")

    def preprocess_model(self, model: Any, **_: Any) -> None:
        config = self.quantization_config
        self.loading = Loading(model, config.description, config.skip, config.has_parts, config.peek)

    def param_needs_quantization(self, model: Any, name: str, **_: Any) -> bool:
        return self.loading.takes(name)

    def get_new_dtype(self, converter: Any, tensor: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Keeps the dtypes of a weight's parts, though the buffers that take them are bytes."""
        return None if dtype is torch.uint8 else super().get_new_dtype(converter, tensor, dtype)

    def get_quantize_ops(self) -> ConversionOps:
        return _Rounding(self.loading)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves the model like one that `optimize` has converted, which may still change its dtype."""
        if self.quantization_config.finishes:
            self.finish(model)

    def finish(self, model: Any) -> None:
        del model.hf_quantizer, model.config.quantization_config
        self.loading.finish()

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


class _Rounding(ConversionOps):
    def __init__(self, loading: Loading) -> None:
        self._loading = loading

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, torch.Tensor]:
        single = {name: each[0] if isinstance(each, list) else each for name, each in tensors.items()}
        return {name: self._loading.weight_for(name, each) for name, each in single.items()}


PreTrainedModel.save_pretrained = with_description(PreTrainedModel.save_pretrained)
