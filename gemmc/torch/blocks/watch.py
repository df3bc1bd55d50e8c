"""Tells whether the modules in a block are as they were. It runs at each call, so its loops are all in C."""

from operator import is_
from typing import Any

from torch import Tensor, nn

_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_OBSTACLES = {"training": "is in training mode", "forward": "has had its forward replaced"}
_OBSTACLES |= dict.fromkeys(_HOOKS, "has a hook")
# Transformers leaves these after `output_hidden_states`. They record attention weights, which sdpa does not give.
_IDLE_HOOKS = "transformers.utils.output_capturing"


class Watch:
    def __init__(self, block: nn.Module, config: Any) -> None:
        """It holds neither the block nor its attributes, which hold this."""
        inner = {name: each for name, each in block.named_modules() if name}
        tables = [block._modules, *(table for each in inner.values() for table in (each._modules, each._parameters))]
        places = [(table, key) for table in tables for key in table]
        places += [(each._parameters, "weight") for each in inner.values() if "_packed" in vars(each)]
        places += [(vars(each), key) for each in inner.values() for key in vars(each) if _matters(each, key)]
        places += [(vars(config), key) for key in getattr(config, "__dict__", ()) if "attn_implementation" in key]
        self._tables, self._keys = zip(*places, strict=True)
        self._values: list[Any] = list(map(dict.get, self._tables, self._keys))
        self._tensors = [each for each in self._values if type(each) is nn.Parameter and each.is_cpu]
        self._addresses = list(map(Tensor.const_data_ptr, self._tensors))

        obstacles = [(vars(nn.modules.module), f"_global{key}", "every module has a hook") for key in _HOOKS]
        obstacles += [
            (vars(each), key, f"its {name} {what}") for name, each in inner.items() for key, what in _OBSTACLES.items()
        ]
        self._obstacles = tuple(zip(*obstacles, strict=True))

    def has_changed(self) -> bool:
        is_same = all(map(is_, map(dict.get, self._tables, self._keys), self._values))
        return not is_same or list(map(Tensor.const_data_ptr, self._tensors)) != self._addresses

    def obstacle(self) -> str | None:
        """Why the modules must, for now, be called one by one."""
        tables, keys, reasons = self._obstacles
        if not any(map(dict.get, tables, keys)):
            return None
        found = zip(map(dict.get, tables, keys), reasons, strict=True)
        return next((reason for value, reason in found if value and not _is_idle(value)), None)


def _matters(module: nn.Module, key: str) -> bool:
    """A linear layer gets another `_packed` for any new weights."""
    return key in ("_packed", "_dtype") if "_packed" in vars(module) else key[0] != "_" and key not in _OBSTACLES


def _is_idle(hooks: Any) -> bool:
    return isinstance(hooks, dict) and all(getattr(each, "__module__", "") == _IDLE_HOOKS for each in hooks.values())
