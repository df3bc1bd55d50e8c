"""Checks a block against the installed Transformers, whose code may not be what `families.py` was written for."""

import copy
import inspect
import warnings
from typing import Any

import torch
from torch import nn

from ...passes.core.errors import Error
from ..converted import Converted
from ..kinds import is_layer, layers_of
from ..precision import Precision
from ..takeover import convert
from .families import BlockFamily
from .recipe import ARGUMENTS, CACHES, Recipe
from .watch import Code

_WIDTH, _HEAD, _TOLERANCE = 32, 8, 1e-4
_SIZES = {
    "hidden_size": _WIDTH,
    "head_dim": _HEAD,
    "num_attention_heads": _WIDTH // _HEAD,
    "num_key_value_heads": 2,
    "intermediate_size": _WIDTH,
    "n_inner": _WIDTH,
    "chunk_size_feed_forward": 0,
}

_Makeup = dict[str, object]  # what each module in a block is, and each function that it holds

_passed: dict[object, _Makeup] = {}


def check(block: nn.Module, kind: type, config: Any, code: Code, family: BlockFamily) -> None:
    """Raises unless the block has the same modules as a small twin, and the twin gives the same results fused."""
    if (key := (repr(vars(config)), code())) not in _passed:
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
                _passed[key] = _try_twin(kind, copy.deepcopy(config), family)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            reason = f"Transformers' {kind.__name__} is not the one that gemmc knows ({error})"
            warnings.warn(f"{reason}, so its layers run one by one", stacklevel=1)
            raise Error(reason) from None
    own, usual = _makeup_of(block), _passed[key]
    for name in own | usual:
        if own.get(name) != usual.get(name):
            raise Error(f"its {name} is {'not converted' if _is_unconverted(block, name) else 'not the usual one'}")


def _makeup_of(block: nn.Module) -> _Makeup:
    makeup: _Makeup = {}
    for name, module in block.named_modules(remove_duplicate=False):
        makeup |= {name: type(module)} if name else {}
        for key, value in vars(module).items():
            if callable(value) and not key.startswith("_") and key != "forward":  # which `watch.py` sees to
                makeup[f"{name}.{key}".lstrip(".")] = getattr(value, "__qualname__", type(value))
    return makeup


def _is_unconverted(block: nn.Module, name: str) -> bool:
    module = dict(block.named_modules()).get(name)
    return module is not None and is_layer(module) and not isinstance(module, Converted)


def _try_twin(kind: Any, config: Any, family: BlockFamily) -> _Makeup:
    from transformers import DynamicCache

    names = set(list(inspect.signature(kind.forward).parameters)[1:])
    if unknown := names - ARGUMENTS:
        raise TypeError(f"it takes {', '.join(sorted(unknown))}")
    for name, size in _SIZES.items():
        setattr(config, name, size)
    with torch.device("meta"):
        twin = kind(config, 0).float().eval()
    random = torch.Generator().manual_seed(0)
    for parameter in twin.to_empty(device="cpu").parameters():
        parameter.normal_(0, _WIDTH**-0.5 if parameter.ndim == 2 else 1, generator=random)
    steps = [
        [torch.randn(2, tokens, size, generator=random).float() for size in (_WIDTH, _HEAD, _HEAD)] for tokens in (3, 1)
    ]

    def results(call: Any) -> torch.Tensor:
        """Runs a prompt and then one more token through `call`, and joins the results."""
        cache = dict.fromkeys(names.intersection(CACHES), DynamicCache()) | {"attention_mask": None}
        return torch.cat([call(x, cache | {"position_embeddings": angles}) for x, *angles in steps], 1)

    wanted = results(lambda x, arguments: twin.forward(x, **arguments))
    for _, layer in layers_of(twin):
        convert(layer, Precision(), (), {})
    if not (results(Recipe(twin, family)) - wanted).norm() < _TOLERANCE * wanted.norm():
        raise ValueError("it computes something else")
    return _makeup_of(twin)
