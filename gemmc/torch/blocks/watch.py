"""Tells whether the modules in a block are as they were. It runs at each call, so its loops are all in C."""

import sys
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from .. import changes
from ..converted import Converted
from ..parameter import PackedWeight

_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_OBSTACLES = {"training": "is in training mode", "forward": "has had its forward replaced"}
_OBSTACLES |= dict.fromkeys(_HOOKS, "has a hook")
# Transformers leaves these after `output_hidden_states`. They record attention weights, which sdpa does not give.
_IDLE_HOOKS = "transformers.utils.output_capturing"
_HELPERS = "apply_rotary_pos_emb", "rotate_half"  # the functions beside a block's class that people patch

_forward_of, _address_of = attrgetter("forward"), Tensor.const_data_ptr


class Code:
    """What Transformers would run for a block. Equal for blocks that run the same."""

    def __init__(self, block: nn.Module, kind: type) -> None:
        self._kinds = [kind, *dict.fromkeys(type(each) for name, each in block.named_modules() if name)]
        self._globals = vars(sys.modules[kind.__module__])

    def __call__(self) -> tuple[Any, ...]:
        return *map(_forward_of, self._kinds), *map(self._globals.get, _HELPERS)


class Watch:
    def __init__(self, block: nn.Module, config: Any, code: Code) -> None:
        """Records the block's state. It holds neither the block nor its attributes, since they hold this."""
        inner = {name: each for name, each in block.named_modules() if name}
        places = [(block._modules, key) for key in block._modules]
        places += [place for each in inner.values() for place in _places_in(each)]
        places += [(vars(config), key) for key in getattr(config, "__dict__", ()) if "attn_implementation" in key]
        self._tables, self._keys = zip(*places, strict=True)
        self._values: list[Any] = list(map(dict.get, self._tables, self._keys))
        self._tensors = [each for each in self._values if type(each) is nn.Parameter and each.is_cpu]
        self._weights = [each for each in self._values if type(each) is PackedWeight]
        self._layers = [vars(each) for each in inner.values() if isinstance(each, Converted)]
        self._modules, self._code = list(inner.values()), code
        self._epoch: object = None  # in which the packed weights were last found settled and the same
        self._marks, self._packed = self._marks_now(), self._packed_now()

        obstacles = [(vars(nn.modules.module), f"_global{key}", "every module has a hook") for key in _HOOKS]
        obstacles += [
            (vars(each), key, f"its {name} {what}") for name, each in inner.items() for key, what in _OBSTACLES.items()
        ]
        self._obstacles = tuple(zip(*obstacles, strict=True))

    def _marks_now(self) -> tuple[Any, ...]:
        return *map(_address_of, self._tensors), *map(type, self._modules), self._code()

    def _packed_now(self) -> list[object]:
        """Returns the layers' matrices, with any write taken in, and their precisions."""
        stores = [each.store for each in self._weights]
        matrices = [store.matrix if store.is_settled else store.for_call() for store in stores]
        return [*matrices, *(layer.get("_scheme") for layer in self._layers)]

    def has_changed(self) -> bool:
        if not all(map(is_, map(dict.get, self._tables, self._keys), self._values)):
            return True
        if (epoch := changes.epoch) is not self._epoch:
            is_packed = all(type(each) is PackedWeight for each in self._weights)  # `swap_tensors` changes that
            if not is_packed or self._packed_now() != self._packed:
                return True
            self._epoch = epoch if all(each.store.is_settled for each in self._weights) else None
        return self._marks_now() != self._marks

    def obstacle(self) -> str | None:
        """Returns why the modules must, for now, be called one by one, or None."""
        tables, keys, reasons = self._obstacles
        if not any(map(dict.get, tables, keys)):
            return None
        found = zip(map(dict.get, tables, keys), reasons, strict=True)
        return next((reason for value, reason in found if value and not _is_idle(value)), None)


def _places_in(module: nn.Module) -> list[tuple[Any, str]]:
    places = [(table, key) for table in (module._modules, module._parameters) for key in table]
    if isinstance(module, Converted):
        return [*places, (vars(module), "bias")]
    return places + [(vars(module), key) for key in vars(module) if not key.startswith("_") and key not in _OBSTACLES]


def _is_idle(hooks: Any) -> bool:
    return isinstance(hooks, dict) and all(getattr(each, "__module__", "") == _IDLE_HOOKS for each in hooks.values())
