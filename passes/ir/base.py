"""What a pass is: a frozen dataclass whose fields are its options, with one method, `run`."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self, dataclass_transform, get_args, get_type_hints

from ..core.errors import Error
from ..core.limits import MAX_DIMENSION
from ..core.remarks import Remark
from .attributes import read_attribute
from .mlir import PassManager, ir, once

_BOOLS: dict[object, bool] = {"true": True, "1": True, 1: True, "false": False, "0": False, 0: False}


def option(help: str, most: int = MAX_DIMENSION, *, least: int = 0) -> Any:
    """Declares an option, which its annotation makes an int, a bool or a str. Left unset, it is None.

    `least` and `most` bound an int.
    """
    return dataclasses.field(default=None, metadata={"help": help, "least": least, "most": most})


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Pass:
    """The class `TileCache` is the flag `--tile-cache`; its field `max_rows` is the option `max-rows`."""

    name: ClassVar[str]
    needs_target: ClassVar[bool]  # whether `gemmc-opt` must give the module a target first

    def __init_subclass__(cls, needs_target: bool = False) -> None:
        if cls.__annotations__:  # each takes a millisecond of the import
            dataclass(frozen=True)(cls)
        cls.needs_target = needs_target
        cls.name = "-".join(re.findall("LLVM|[A-Z][a-z0-9]*", cls.__name__)).lower()

    def __post_init__(self) -> None:
        for key, field in self.options().items():
            if (value := getattr(self, field.name)) is None:
                continue
            kind, what = self._kind_of(field), f"{self.name}: the option {key}"
            if kind is int:
                least, most = field.metadata.get("least", 0), field.metadata.get("most", MAX_DIMENSION)
                if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
                    raise Error(f"{what} must be a whole number from {least} to {most}, not {value!r:.60}")
            elif not isinstance(value, kind):
                raise Error(f"{what} must be {'true or false' if kind is bool else 'a string'}, not {value!r:.60}")

    def run(self, module: ir.Module) -> None:
        """Rewrites `module` in place, or raises a `Refusal`."""
        raise TypeError(f"{type(self).__name__} must define run()")

    @classmethod
    def options(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name.replace("_", "-"): field for field in dataclasses.fields(cls)}

    def settings(self) -> dict[str, Any]:
        """Returns the options that are set, by their names on the command line."""
        values = {key: getattr(self, field.name) for key, field in self.options().items()}
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def _kind_of(cls, field: dataclasses.Field[Any]) -> type:
        annotation = get_type_hints(cls)[field.name] if isinstance(field.type, str) else field.type
        kinds = set(get_args(annotation) or [annotation]) - {type(None)}
        if len(kinds) != 1 or not kinds <= {int, bool, str}:
            raise TypeError(f"{cls.__name__}.{field.name} must be declared as an int, a bool or a str")
        return kinds.pop()

    @classmethod
    def with_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Makes the pass from options by their names on the command line. A value may be text, as it is there."""
        known = cls.options()
        for key in settings.keys() - known.keys():
            raise Error(f"{cls.name} has no option {key!r}; it has {', '.join(known) or 'none'}")
        return cls(**{known[key].name: _as(cls._kind_of(known[key]), value) for key, value in settings.items()})

    def configured_by(self, module: ir.Module) -> Self:
        """Returns this pass, with unset options taken from the module's attribute `gemmc.<pass name>`."""
        stored = read_attribute(module.operation, f"gemmc.{self.name}", {})
        if not isinstance(stored, dict):
            raise Error(f"the attribute gemmc.{self.name} must be a dictionary of that pass's options")
        return self.with_settings(stored | self.settings())

    def __str__(self) -> str:
        settings = " ".join(f"{key}={_spell(value)}" for key, value in self.settings().items())
        return f"{self.name}{{{settings}}}" if settings else self.name


def _as(kind: type, value: Any) -> Any:
    """Converts an option from the command line or an attribute. What does not convert is left to be refused."""
    if isinstance(value, ir.BoolAttr):
        return value.value
    if kind is bool and isinstance(value, str | int):
        return _BOOLS.get(value.lower() if isinstance(value, str) else value, value)
    return int(value) if kind is int and isinstance(value, str) and re.fullmatch("-?[0-9]{1,18}", value) else value


def _spell(value: object) -> str:
    """Returns an option's value as the command line takes it."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.fullmatch(r"[^\s,(){}'\"]+", text):
        return text
    return f"'{text}'" if '"' in text else f'"{text}"'


_remarks: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def remark(gemm: int | None, topic: str, text: str) -> None:
    """Adds a line to `explain()`: under that GEMM or, with None, outside them. Any topic will do."""
    if (listener := _remarks.get()) is not None:
        listener.append(Remark(gemm, topic, text))


@contextmanager
def collect_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _remarks.set(remarks)
    try:
        yield remarks
    finally:
        _remarks.reset(token)


def run_upstream(module: ir.Module, *passes: str, verify: bool = True) -> None:
    """Runs upstream's passes. It verifies the IR first, since most of them crash on IR that is invalid."""
    if verify:
        module.operation.verify()
    manager = once(passes, lambda: PassManager.parse(f"builtin.module({','.join(passes)})"))
    manager.enable_verifier(False)
    manager.run(module.operation)


def erase_dead_ops(module: ir.Module) -> None:
    # Not CSE: on tensors it would merge the `tensor.empty` ops that stand for distinct buffers.
    run_upstream(module, "trivial-dce", verify=False)
