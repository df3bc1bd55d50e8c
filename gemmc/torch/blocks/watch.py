"""Tells whether the modules in a block are as they were. It runs at each call, so its loops are all in C."""

import sys
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ..converted import Converted
from ..parameter import PackedWeight

_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_OBSTACLES = {"training": "is in training mode", "forward": "has had its forward replaced"}
_OBSTACLES |= dict.fromkeys(_HOOKS, "has a hook")
# Transformers leaves these after `output_hidden_states`. They record attention weights, which sdpa does not give.
_IDLE_HOOKS = "transformers.utils.output_capturing"
_HELPERS = "apply_rotary_pos_emb", "rotate_half"  # the functions beside a block's class that people patch

_forward_of, _store_of, _is_settled, _matrix_of = map(attrgetter, ("forward", "store", "is_settled", "matrix"))


class Code:
    """What Transformers would run for a block. Equal for blocks that run the same."""

    def __init__(self, block: nn.Module, kind: type) -> None:
        self._kinds = [kind, *dict.fromkeys(type(each) for name, each in block.named_modules() if name)]
        self._globals = vars(sys.modules[kind.__module__])

    def __call__(self) -> tuple[Any, ...]:
        return *map(_forward_of, self._kinds), *map(self._globals.get, _HELPERS)


class Watch:
    def __init__(self, block: nn.Module, config: Any, code: Code) -> None:
        """It holds neither the block nor its attributes, which hold this."""
        inner = {name: each for name, each in block.named_modules() if name}
        places = [(block._modules, key) for key in block._modules]
        places += [place for each in inner.values() for place in _places_in(each)]
        places += [(vars(config), key) for key in getattr(config, "__dict__", ()) if "attn_implementation" in key]
        self._tables, self._keys = zip(*places, strict=True)
        self._values: list[Any] = list(map(dict.get, self._tables, self._keys))
        self._tensors = [each for each in self._values if type(each) is nn.Parameter and each.is_cpu]
        self._weights = [each for each in self._values if type(each) is PackedWeight]
        self._modules, self._code = list(inner.values()), code
        self._marks = self._marks_now()

        obstacles = [(vars(nn.modules.module), f"_global{key}", "every module has a hook") for key in _HOOKS]
        obstacles += [
            (vars(each), key, f"its {name} {what}") for name, each in inner.items() for key, what in _OBSTACLES.items()
        ]
        self._obstacles = tuple(zip(*obstacles, strict=True))

    def _marks_now(self) -> tuple[Any, ...]:
        stores = list(map(_store_of, self._weights))
        if not all(map(_is_settled, stores)):
            for store in stores:
                store.for_call()
        addresses = map(Tensor.const_data_ptr, self._tensors)
        return *addresses, *map(_matrix_of, stores), *map(type, self._modules), self._code()

    def has_changed(self) -> bool:
        is_same = all(map(is_, map(dict.get, self._tables, self._keys), self._values))
        is_same = is_same and all(map(isinstance, self._weights, repeat(PackedWeight)))  # `swap_tensors` changes that
        return not is_same or self._marks_now() != self._marks

    def obstacle(self) -> str | None:
        """Why the modules must, for now, be called one by one."""
        tables, keys, reasons = self._obstacles
        if not any(map(dict.get, tables, keys)):
            return None
        found = zip(map(dict.get, tables, keys), reasons, strict=True)
        return next((reason for value, reason in found if value and not _is_idle(value)), None)


def _places_in(module: nn.Module) -> list[tuple[Any, str]]:
    places = [(table, key) for table in (module._modules, module._parameters) for key in table]
    if isinstance(module, Converted):
        return [*places, (vars(module), "_scheme"), (vars(module), "bias")]
    return places + [(vars(module), key) for key in vars(module) if not key.startswith("_") and key not in _OBSTACLES]


def _is_idle(hooks: Any) -> bool:
    return isinstance(hooks, dict) and all(getattr(each, "__module__", "") == _IDLE_HOOKS for each in hooks.values())
