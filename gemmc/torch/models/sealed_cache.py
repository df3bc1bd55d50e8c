"""A `DynamicCache` that keeps its tensors to itself, until something asks for its `layers`.

Until then a fused model need not check them for each token, and nothing but `update` can tell how they are held.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..tracing.seals import Seal, Sealer

# These hand out no layer and no tensor. Whatever else is inherited goes through `layers`.
_DISCREET = ["__len__", "get_seq_length", "get_max_length", "get_mask_sizes", "get_recurrent_states_to_keep"]
_DISCREET += ["is_initialized", "is_croppable", "is_sliding", "is_linear", "is_dummy", "batch_size"]
_DISCREET += ["reset", "crop", "reorder_cache", "batch_repeat_interleave", "batch_select_indices"]
_DISCREET += ["activate_past_recording", "is_recording_past"]


def can_be_sealed(cache: Any) -> bool:
    kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache and not cache.offloading else {None}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class SealedCache(DynamicCache, Sealer):
    is_compileable = offloading = False

    def __init__(self, cache: DynamicCache, rounds: bool) -> None:
        """Takes over an empty cache. If it `rounds`, it holds f32 keys and values in bf16."""
        self._held, self._rounds = Seal(cache), rounds

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self._rounds:
            return self._inner().update(key_states, value_states, *args, **kwargs)
        keys, values = self._inner().update(key_states.bfloat16(), value_states.bfloat16(), *args, **kwargs)
        return keys.to(key_states.dtype), values.to(value_states.dtype)

    @property
    def layers(self) -> Any:
        return self._unsealed().layers

    @layers.setter
    def layers(self, layers: Any) -> None:
        self._unsealed().layers = layers

    @property
    def layer_class_to_replicate(self) -> Any:
        return self._inner().layer_class_to_replicate

    def __reduce__(self) -> tuple[Any, ...]:
        """Makes its copies and pickles plain caches."""
        own = {name: each for name, each in vars(self).items() if name not in ("_held", "_rounds")}
        return DynamicCache, (), vars(self._unsealed()) | own

    def _inner(self) -> Any:
        return self._held.open() if type(self._held) is Seal else self._held

    def _unsealed(self) -> Any:
        """Gives up the seal for good, and from then on holds the keys and values as they come."""
        cache = self._inner()
        for layer in cache.layers if self._rounds else ():
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys.to(torch.float32), layer.values.to(torch.float32)
        self._held, self._rounds = cache, False
        return cache


def _passed_on(name: str) -> Any:
    if isinstance(getattr(DynamicCache, name, None), property):
        return property(lambda self: getattr(self._inner(), name))
    return lambda self, *args, **kwargs: getattr(self._inner(), name)(*args, **kwargs)


for _name in _DISCREET:
    setattr(SealedCache, _name, _passed_on(_name))
