"""Has Transformers' `generate` seal the cache that it makes for a converted model."""

import weakref
from typing import Any

import torch
from torch import nn

from ..converted import Converted

_PREPARE = "_prepare_cache_for_generation"


class _Preparer:
    """Stands for a model's method of that name. It must not keep the model alive."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __call__(self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        from .sealed_cache import SealedCache, can_be_sealed  # which imports Transformers

        model: Any = self._model()
        is_users = model_kwargs.get("cache") is not None
        result = getattr(type(model), _PREPARE)(model, generation_config, model_kwargs, *args, **kwargs)
        if not is_users and can_be_sealed(cache := model_kwargs.get("cache")):
            model_kwargs["cache"] = SealedCache(cache, model.dtype is torch.float32 and _quantizes_activations(model))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return new_preparer, (self._model(),)


def _quantizes_activations(model: nn.Module) -> bool:
    asked = (each for each in model.modules() if isinstance(each, Converted) and each._scheme.activations)
    return any(each._scheme_in_use().activations for each in asked)


def seal_caches(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), _PREPARE):
            vars(module).setdefault(_PREPARE, _Preparer(module))


def new_preparer(model: nn.Module) -> _Preparer:
    return _Preparer(model)


new_preparer.__module__, new_preparer.__qualname__ = "gemmc.torch", "_new_preparer"
