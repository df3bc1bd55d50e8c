"""The `mode` and `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ...passes.core.errors import Error
from ...tuning.lookup import Budget

_TUNING_MODES = "max-autotune", "max-autotune-no-cudagraphs"
_MODES = "default", "lite", "reduce-overhead", *_TUNING_MODES
_OPTIONS = "tune", "verbose"
_OPTIONS_OF_OPTIMIZE = "weights", "activations", "group_size", "skip"


@dataclass
class BackendSettings:
    budget: Budget | None  # for tuning each kernel
    is_verbose: bool

    @classmethod
    def checked(cls, mode: Any, options: Any) -> Self:
        if mode is not None and mode not in _MODES:
            raise Error(f"the gemmc backend has no mode {mode!r:.60}; its modes are {', '.join(map(repr, _MODES))}")
        if not isinstance(options := options or {}, Mapping):
            raise Error(f"the gemmc backend's options must be a dict, not {type(options).__name__}")
        for name in options:
            if name not in _OPTIONS:
                known = f"its options are {' and '.join(map(repr, _OPTIONS))}"
                advice = f". Call gemmc.torch.optimize(model, {name}=...) first" if name in _OPTIONS_OF_OPTIMIZE else ""
                raise Error(f"the gemmc backend has no option {name!r:.60}; {known}{advice}")
        if not isinstance(is_verbose := options.get("verbose", False), bool):
            raise Error(f"verbose must be True or False, not {is_verbose!r:.60}")
        return cls(Budget.checked(options.get("tune", mode in _TUNING_MODES)), is_verbose)
