"""Passes as `mlir-opt` spells them: `tile-cache{mc=96}`, flags, and nested pipelines."""

import difflib
import re
from dataclasses import replace

from ..lowering.stages import is_for_gpu, pipeline_for
from ..machine.targets import emulating, is_gpu, resolve_target
from ..passes.core.errors import Error
from ..passes.core.limits import MAX_NESTING
from ..passes.dialect.decompose import Decompose
from ..passes.gpu.ir.attributes import gpu_of, is_emulated, set_gpu
from ..passes.gpu.machine.machines import GPUS
from ..passes.ir.annotations import set_target, target_of
from ..passes.ir.base import Pass
from ..passes.ir.mlir import ir
from ..passes.machine.target import ATTRIBUTE, GPU_ATTRIBUTE
from ..passes.pipeline import Upstream, passes_until

PASSES: dict[str, type[Pass]] = {
    step.name: type(step) for step in (*pipeline_for(False), *pipeline_for(True), Decompose())
}
WHOLE_PIPELINE = "gemmc-pipeline"
TARGET_OPTIONS = {
    "target": "host, or a named CPU or GPU (default: the module's own, else host)",
    "threads": "the most threads to use (default: the module's own, else this process's CPUs)",
    "emulate": "true puts plain code in place of AMX, and of what this CPU lacks; or keeps a GPU's kernels emulable",
}
PIPELINE_OPTIONS = TARGET_OPTIONS | {"until": "stop after this pass"}
# For hints. The bindings cannot list upstream's passes.
_COMMON_UPSTREAM = "canonicalize", "cse", "inline", "symbol-dce", "one-shot-bufferize", "convert-linalg-to-loops"
PASS_NAMES = *PASSES, WHOLE_PIPELINE, "set-target", *_COMMON_UPSTREAM

_QUOTED = r"""\"[^"]*"|'[^']*'"""
_OPTION = re.compile(rf"""([\w-]+)(?:=({_QUOTED}|\{{[^{{}}]*\}}|[^\s"'{{]\S*))?(?:\s+|$)""")


class UnknownPass(Error):
    """A name that is neither one of gemmc's passes nor one of upstream's."""


class SetTarget(Pass):
    """Write the target into the module. A pass that needs one and finds none gets the host."""

    target: str | None = None
    threads: int | None = None
    emulate: bool | None = None

    def __post_init__(self) -> None:
        resolve_target("avx2" if self.target is None or is_gpu(self.target) else self.target, self.threads)
        if not isinstance(self.emulate, bool | None):
            raise Error(f"the option emulate must be true or false, not {self.emulate!r:.60}")

    def run(self, module: ir.Module) -> None:
        if is_gpu(self.target) or (self.target is None and is_for_gpu(module)):
            self._set_gpu(module)
            return
        _drop(module, GPU_ATTRIBUTE)
        if ATTRIBUTE not in module.operation.attributes:
            chosen = resolve_target(self.target or "host", self.threads)
        elif self.settings():
            own = target_of(module)
            threads = self.threads or own.threads
            name = self.target or (own.name if own.emulated and self.emulate is False else None)
            chosen = resolve_target(name, threads) if name else replace(own, threads=threads)
        else:
            return
        set_target(module, emulating(chosen) if self.emulate else chosen)

    def _set_gpu(self, module: ir.Module) -> None:
        if self.threads:
            raise Error("the option threads is for CPU targets")
        emulated = bool(self.emulate) if self.emulate is not None or self.target else is_emulated(module)
        set_gpu(module, GPUS[self.target] if self.target else gpu_of(module), emulated)
        _drop(module, ATTRIBUTE)


def _drop(module: ir.Module, attribute: str) -> None:
    if attribute in module.operation.attributes:
        del module.operation.attributes[attribute]


class _WholePipeline(Pass):
    """A stand-in for the CPU's passes or the GPU's, whichever the module turns out to be for."""

    until: str | None

    def __post_init__(self) -> None:
        if self.until is not None:
            passes_until(self.until, tuple(kind() for kind in PASSES.values()))


def resolved(passes: list[Pass], for_gpu: bool) -> list[Pass]:
    """Replaces each whole pipeline with its passes for the target at that point. `for_gpu` describes the input."""
    found: list[Pass] = []
    for step in passes:
        if isinstance(step, SetTarget) and step.target:
            for_gpu = is_gpu(step.target)
        if isinstance(step, _WholePipeline):
            found += passes_until(step.until, pipeline_for(for_gpu)) if step.until else pipeline_for(for_gpu)
        else:
            found.append(step)
    return found


def passes_for(name: str, options: str) -> list[Pass]:
    """Returns the passes that the flag `--name="options"` stands for."""
    if name in PASSES:
        return [PASSES[name].with_settings(_parse_options(name, options))]
    if name == SetTarget.name:
        return [SetTarget.with_settings(_parse_options(name, options))]
    if name != WHOLE_PIPELINE:
        return [_upstream(f"{name}{{{options}}}" if options else name, name)]
    settings = _parse_options(name, options)
    for key in settings.keys() - PIPELINE_OPTIONS.keys():
        raise Error(f"{name} has no option {key!r}; it has {', '.join(PIPELINE_OPTIONS)}")
    until = settings.pop("until", None)
    return [SetTarget.with_settings(settings), _WholePipeline(until)]


def _upstream(text: str, name: str) -> Upstream:
    try:
        return Upstream(text)
    except Error as error:
        if f"'{name}' does not refer to a registered pass" not in str(error):
            raise
    hint = "".join(f"did you mean {each}? " for each in difflib.get_close_matches(name, PASS_NAMES, 1))
    raise UnknownPass(f"unknown pass {name!r:.80}; {hint}--list-passes shows gemmc's")


def _parse_options(name: str, options: str) -> dict[str, str]:
    """Parses `key=value key="a value" key`. As in `mlir-opt`, a key alone is true."""
    settings, rest = {}, options.strip()
    while rest:
        if not (found := _OPTION.match(rest)):
            raise Error(f'{name}: expected options such as "key=value key=value", not {rest!r:.60}')
        value = found[2] or "true"
        settings[found[1]], rest = value[1:-1] if value[0] in "\"'{" else value, rest[found.end() :]
    return settings


def parse_pipeline(text: str) -> list[Pass]:
    """Parses text like `builtin.module(a, func.func(b{x=1}))`. gemmc's passes run on the module however nested."""
    return _parse_elements(text, anchors=[])


def _parse_elements(text: str, anchors: list[str]) -> list[Pass]:
    passes = []
    for element in _split(text):
        found = re.fullmatch(r"([\w.-]+)\s*(?:\((.*)\)|\{(.*)\})?", element, re.DOTALL)
        if found is None:
            raise Error(
                f"cannot read {element!r:.80} in the pass pipeline; expected name, name{{options}} or op(passes)"
            )
        name, nested, options = found.groups()
        if nested is not None:
            passes += _parse_elements(
                nested, anchors if name in ("builtin.module", "any") and not anchors else [*anchors, name]
            )
        elif name in (*PASSES, SetTarget.name, WHOLE_PIPELINE):
            passes += passes_for(name, options or "")
        else:
            passes.append(_upstream("".join(f"{anchor}(" for anchor in anchors) + element + ")" * len(anchors), name))
    return passes


def _split(text: str) -> list[str]:
    """Splits the text at the commas that are outside any bracket or quotes."""
    elements, depth = [""], 0
    for token in re.findall(f"{_QUOTED}|.", text, re.DOTALL):
        depth += (token in ("(", "{")) - (token in (")", "}"))
        if not 0 <= depth <= MAX_NESTING:
            break
        if token == "," and depth == 0:
            elements.append("")
        else:
            elements[-1] += token
    if depth:
        raise Error(f"the brackets in the pass pipeline {text!r:.80} do not match, or nest too deeply")
    return [element.strip() for element in elements if element.strip()]
