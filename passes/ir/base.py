"""What a pass is: a frozen dataclass whose fields are its options, with one method, `run`."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform

from ..core.errors import Error, require_count
from ..core.limits import MAX_DIMENSION
from ..core.remarks import Remark
from .attributes import read_attribute
from .mlir import PassManager, ir, once


def option(help: str, most: int = MAX_DIMENSION) -> Any:
    """Declares a whole-number option. Left unset, the pass chooses."""
    return dataclasses.field(default=None, metadata={"help": help, "most": most})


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
            if (value := getattr(self, field.name)) is not None:
                require_count(f"{self.name}: the option {key}", value, field.metadata["most"])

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
    def with_settings(cls, settings: dict[str, Any]) -> Self:
        known = cls.options()
        for key in settings.keys() - known.keys():
            raise Error(f"{cls.name} has no option {key!r}; it has {', '.join(known) or 'none'}")
        return cls(**{known[key].name: value for key, value in settings.items()})

    def configured_by(self, module: ir.Module) -> Self:
        """Returns this pass, with unset options taken from the module's attribute `gemmc.<pass name>`."""
        stored = read_attribute(module.operation, f"gemmc.{self.name}", {})
        if not isinstance(stored, dict):
            raise Error(f"the attribute gemmc.{self.name} must be a dictionary of that pass's options")
        return self.with_settings(stored | self.settings())

    def __str__(self) -> str:
        settings = " ".join(f"{key}={value}" for key, value in self.settings().items())
        return f"{self.name}{{{settings}}}" if settings else self.name


_remarks: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def remark(gemm: int | None, topic: str, text: str) -> None:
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
