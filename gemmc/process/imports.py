"""Acts on another library's module once that is imported, where importing it here would take seconds."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Finds one module as the other finders do, and acts once it has run."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        others = (each for each in sys.meta_path if name == self._name and not isinstance(each, _Finder))
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    self._action()

            spec.loader.exec_module = exec_module
        return spec
