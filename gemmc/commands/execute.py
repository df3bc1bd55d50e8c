"""`gemmc-opt --run`: executes a module at any stage, by lowering what is left of it in the plainest way."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..arrays import Array
from ..dtypes import DTYPES
from ..lowering import program_of
from ..passes.bufferize import Bufferize
from ..passes.c_signature import CSignature
from ..passes.generalize import Generalize
from ..passes.infer_signature import InferSignature
from ..passes.lower_to_llvm import LowerToLLVM
from ..passes.pipeline import Upstream, run_passes
from ..passes.support.annotations import argument_notes, result_notes, retype
from ..passes.support.base import Pass
from ..passes.support.errors import Error
from ..passes.support.gemm import contractions
from ..passes.support.mlir import DYNAMIC, before, find_all, functions, integer_type, ir, llvm, memref
from ..passes.support.signature import LAYER, PREPARE, WORKSPACE_SUFFIX, Argument
from ..passes.support.structured import element_of
from ..program import Program
from ..runtime.arguments import concrete_shape
from ..runtime.executable import Executable
from .accuracy import TOLERANCES, relative_error
from .pass_flags import SetTarget

# What each dynamic size is set to: nothing, a streamed row, ragged tiles, and many tiles.
_SIZES = (0, 1, 7, 67)
_MOST_ELEMENTS = 1 << 28

_SCALAR_MATH = (
    "math-extend-to-supported-types",
    "arith-emulate-unsupported-floats{source-types=bf16,f16 target-type=f32}",
    "convert-math-to-libm",
    "arith-expand{include-bf16=true}",
    "convert-vector-to-scf",
)


class Comparison:
    """Make it from the input, before any pass runs; then `check` what the passes made of it."""

    def __init__(self, module: ir.Module) -> None:
        original = _copy(module)
        self._notes = None
        self._tolerance = _tolerance(original)
        if not _is_described(original):
            run_passes(original, [Generalize(), InferSignature()])
            [function] = functions(original)
            self._notes = argument_notes(function), result_notes(function)
        self._original = _finish(original)

    def check(self, module: ir.Module) -> str:
        transformed = _copy(module)
        if self._notes and not _is_described(transformed):
            if len(functions(transformed)) != 1:
                raise Error("--run cannot tell which function to call; run infer-signature before the other passes")
            [function] = functions(transformed)
            run_passes(transformed, [Generalize()])
            function.attributes["sym_name"] = ir.StringAttr.get(LAYER)
            arguments, results = self._notes
            if len(function.arguments) == len(arguments) + len(results):
                retype(function, arguments + [notes | {"role": "output"} for notes in results])
            elif (len(function.arguments), len(function.type.results)) == (len(arguments), len(results)):
                retype(function, arguments, results)
        programs = self._original, _finish(transformed)

        rng = np.random.default_rng(0)
        given = [_constants(program) for program in programs]
        inputs = [[(a.dtype, a.shape) for a in program.layer.with_role("input")] for program in programs]
        if inputs[0] != inputs[1] or [(c.dtype, c.shape) for c in given[0]] != [(c.dtype, c.shape) for c in given[1]]:
            raise Error("the passes changed the function's arguments, so --run cannot compare the two")
        constants = [_random(rng, argument, {}) for argument in given[0]]
        executables = [Executable(program, constants) for program in programs]
        worst = 0.0
        for sizes in self._sizes_to_try():
            arrays = [_random(rng, argument, sizes) for argument in self._original.layer.with_role("input")]
            expected, actual = (self._call(executable, arrays, sizes) for executable in executables)
            for position, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
                error, allowed = relative_error(got, wanted), self._tolerance
                if not error <= allowed:
                    at = "".join(f", {name} = {size}" for name, size in sizes.items())
                    raise Error(
                        f"the numbers differ (result {position}{at}): relative error {error:.2g}, over {allowed:.0e}"
                    )
                worst = max(worst, error)
        return f"the numbers agree (relative error {worst:.1e})"

    def _sizes_to_try(self) -> Iterator[dict[str, int]]:
        names = list(self._original.layer.sizes)
        for first in _SIZES if names else _SIZES[:1]:
            yield {name: 2 + position % 2 if position else first for position, name in enumerate(names)}

    def _call(self, executable: Executable, arrays: list[Array], sizes: dict[str, int]) -> tuple[Array, ...]:
        # NaN shows up any element that is not written.
        outputs = self._original.layer.with_role("output")
        out = tuple(np.full(_checked_shape(o, sizes), np.nan, DTYPES[o.dtype]) for o in outputs)
        if executable.enter(out if len(out) > 1 else out[0], *arrays) is None:
            raise Error("the passes changed the function's results, so --run cannot compare the two")
        return out


def _tolerance(module: ir.Module) -> float:
    """That of the narrowest type anywhere, and more if the input keeps its sums in one, which gemmc never does."""
    types = {str(element_of(value)) for op in find_all(module) for value in (*op.operands, *op.results)}
    allowed = [TOLERANCES["f32"], *(TOLERANCES[name] for name in types & TOLERANCES.keys())]
    for op in contractions(module):
        if (sums := str(element_of(op.operands[2]))) in ("bf16", "f16"):
            allowed.append(TOLERANCES[sums] * math.sqrt(max(1, *op.operands[0].type.shape[-1:])))
    return max(allowed)


def _copy(module: ir.Module) -> ir.Module:
    return ir.Module.parse(module.operation.get_asm(enable_debug_info=True))


def _layer(module: ir.Module) -> Any:
    return next(
        (op for op in module.body.operations if "sym_name" in op.attributes and op.sym_name.value == LAYER), None
    )


def _is_described(module: ir.Module) -> bool:
    """Whether `infer-signature` has run. A graph's IR names its inputs, but not yet its results' shapes."""
    layer = _layer(module)
    if layer is None or not len(layer.regions[0].blocks):
        return False
    if any(notes.get("role") == "output" for notes in argument_notes(layer)):
        return True
    if isinstance(layer, llvm.LLVMFuncOp) or not any(argument_notes(layer)):
        return False
    results = zip(layer.type.results, result_notes(layer), strict=True)
    return all(isinstance(t, ir.ShapedType) and ("shape" in notes or DYNAMIC not in t.shape) for t, notes in results)


def _finish(module: ir.Module) -> Program:
    layer = _layer(module)
    steps: list[Pass] = [SetTarget()]
    if not isinstance(layer, llvm.LLVMFuncOp):
        has_c_signature = any("parameter" in notes for notes in argument_notes(layer))
        if len(layer.type.results):
            steps.append(Bufferize())
        steps += [Upstream("convert-linalg-to-loops"), Upstream("scf-forall-to-for")]
        run_passes(module, steps)
        _free_temporaries(module)
        steps = [*([] if has_c_signature else [CSignature()]), *map(Upstream, _SCALAR_MATH), LowerToLLVM()]
    run_passes(module, steps)
    _ask_for_no_workspace(module)
    return program_of(module)


def _free_temporaries(module: ir.Module) -> None:
    """Upstream's deallocation passes give up on a function that calls an intrinsic."""
    for op in find_all(module, memref.AllocOp):
        *_, end = op.operation.block.operations
        if not len(end.successors) and not any(isinstance(value.type, ir.MemRefType) for value in end.operands):
            with before(end):
                memref.dealloc(op.result)


def _ask_for_no_workspace(module: ir.Module) -> None:
    """Where `plan-workspace` has not run, temporaries come from malloc."""
    defined = {op.sym_name.value for op in find_all(module, llvm.LLVMFuncOp)}
    for name in (LAYER, PREPARE):
        if name in defined and name + WORKSPACE_SUFFIX not in defined:
            with ir.InsertionPoint(module.body):
                i64 = integer_type(64)
                sizer = llvm.LLVMFuncOp(name + WORKSPACE_SUFFIX, ir.TypeAttr.get(llvm.FunctionType.get(i64, [])))
            with ir.InsertionPoint(sizer.body.blocks.append()):
                llvm.ReturnOp(arg=llvm.mlir_zero(i64))


def _constants(program: Program) -> list[Argument]:
    return program.prepare.with_role("input") if program.prepare else program.layer.with_role("constant")


def _checked_shape(argument: Argument, sizes: dict[str, int]) -> tuple[int, ...]:
    shape = concrete_shape(argument.shape, sizes)
    if argument.dtype not in DTYPES or math.prod(shape) > _MOST_ELEMENTS:
        raise Error(f"--run takes tensors of {', '.join(DTYPES)} with up to 2^28 elements, not {argument}")
    return shape


def _random(rng: np.random.Generator, argument: Argument, sizes: dict[str, int]) -> Array:
    values = rng.standard_normal(_checked_shape(argument, sizes), np.float32)
    return np.asarray(values).astype(DTYPES[argument.dtype])
