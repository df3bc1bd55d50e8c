"""Has Transformers' own loader open the folders that converted models save, whichever of the two is imported first.

Transformers has no entry point for a quantization method, and importing it here would take seconds.
"""

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LOADER = "transformers.modeling_utils"


def _register() -> None:
    # A version that gemmc does not support must still import. It then refuses such a folder, as it does without gemmc.
    with suppress(ImportError, AttributeError):
        from .torch.models import quantizer  # noqa: F401 - which registers itself


class _LoaderFinder:
    """Finds that one module as the other finders do, and registers gemmc once it has run."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if name == _LOADER and not isinstance(each, _LoaderFinder))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == _LOADER:  # a loader may serve other modules too
                    _register()

            spec.loader.exec_module = exec_module
        return spec


def install() -> None:
    if _LOADER in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _LoaderFinder())
