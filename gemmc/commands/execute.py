"""`gemmc-opt --run`: executes a module before and after its passes, and compares the numbers."""

import math
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np

from ..arrays.accuracy import TOLERANCES, relative_error, summation_error
from ..arrays.conversion import Array
from ..arrays.dtypes import DTYPES, dtype_name, numpy_dtype
from ..gpu.executable import GpuExecutable
from ..gpu.program import GpuProgram
from ..machine import jit
from ..passes.core.errors import Error
from ..passes.core.signature import SIZE, Argument, Signature
from ..passes.ir.mlir import find_all, ir, linalg
from ..passes.ir.scalars import element_of
from ..passes.ir.structured import axes_of, indexing_maps, is_structured
from ..passes.machine.formats import FORMATS
from ..runtime.arguments import SizeValues, concrete_shape
from ..runtime.executable import Executable
from ..runtime.program import Compiled, Loaded, Program
from .emulated_lowering import has_kernels, lower_for_emulator
from .generic_lowering import apply_description, infer_description, lower_generically, runnable_copy

_FIRST_SIZES = (0, 1, 7, 67)  # nothing, a streamed row, a ragged tile, many tiles
# Integer sums are exact. A quantized result may land on the other side of a tie now and then.
_BY_DTYPE = {**dict.fromkeys(("s64", "s32", "s16", "bool"), 0.0), "u8": 5e-3, "s8": 5e-3, "fp8": 2e-2}
_MOST_ELEMENTS = 1 << 28


class Comparison:
    """A check that passes keep a module's results. Make it before any pass runs, and call `check` afterwards."""

    def __init__(self, module: ir.Module) -> None:
        original = runnable_copy(module)
        self._tolerance = _tolerance(original)
        self._description = infer_description(original)
        self._original = lower_generically(original)

    def check(self, module: ir.Module) -> str:
        copy = runnable_copy(module)
        if self._description:
            apply_description(copy, self._description)
        transformed = lower_for_emulator(copy) if has_kernels(copy) else lower_generically(copy)
        if _interface(transformed) != _interface(self._original):
            raise Error("the passes changed the function's arguments or results, so --run cannot compare the two")
        # The IR may be anything, and write anywhere.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            try:
                worst = child.submit(_compare, self._original, transformed, self._tolerance).result()
            except BrokenProcessPool:
                raise Error("the compiled code crashed; look for an access out of bounds") from None
        return f"the numbers agree (relative error {worst:.1e})"


def _tolerance(module: ir.Module) -> float:
    """Returns the error to allow: that of the narrowest type, or what the input's own sums lose if that is more."""
    types = {str(element_of(value)) for op in find_all(module) for value in (*op.operands, *op.results)}
    allowed = [TOLERANCES["f32"], *(TOLERANCES[name] for name in types & TOLERANCES.keys())]
    for op in (op for op in find_all(module) if is_structured(op) and linalg.isa_contraction_op(op.operation)):
        (lhs, *_, sums), (lhs_map, *_, sums_map) = op.operands, indexing_maps(op)
        summed = zip(axes_of(lhs_map), lhs.type.shape, strict=True)
        depth = math.prod(max(size, 1) for axis, size in summed if axis not in axes_of(sums_map))
        if (dtype := str(element_of(sums))) in TOLERANCES:
            allowed.append(summation_error(dtype, depth))
    if max(allowed) > 0.1:
        raise Error("the input sums too many terms in a 16-bit type to be a reference for --run; have it sum in f32")
    return max(allowed)


def _constants(program: Program | GpuProgram) -> list[Argument]:
    return program.prepare.with_role("input") if program.prepare else program.layer.with_role("constant")


def _interface(program: Program | GpuProgram) -> list[list[object]]:
    groups = _constants(program), program.layer.with_role("input"), program.layer.with_role("output")
    if not groups[-1] or any(argument.dtype not in (*DTYPES, SIZE) for group in groups for argument in group):
        raise Error(f"--run needs a function that takes and returns tensors of {', '.join(DTYPES)}")
    return [[(argument.dtype, argument.shape) for argument in group] for group in groups]


def _load(program: Program | GpuProgram, constants: list[Array]) -> Loaded:
    if isinstance(program, GpuProgram):
        return GpuExecutable(Compiled("", program, program.kernels.encode(), [], {}), constants)
    code = tuple(jit.object_code(each, program.target.features) for each in program.llvm_ir)
    return Executable(program, code, [each.view for each in constants])


def _compare(original: Program, transformed: Program | GpuProgram, tolerance: float) -> float:
    rng = np.random.default_rng(0)
    constants = [_random(rng, argument, {}, may_be_weights=True) for argument in _constants(original)]
    executables = [_load(each, [array.copy() for array in constants]) for each in (original, transformed)]
    worst = 0.0
    for sizes in map(original.layer.at_least, _sizes_to_try(list(original.layer.sizes))):
        inputs = [
            _random(rng, each, sizes, position > 0) for position, each in enumerate(original.layer.with_role("input"))
        ]
        expected, actual = (_call(each, inputs, original.layer, sizes) for each in executables)
        for position, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
            which = ", ".join([f"result {position}", *(f"{name} = {size}" for name, size in sizes.items())])
            if wanted.size > 16 and not np.isfinite(wanted).any():
                raise Error(f"the input gives no finite number ({which}), so --run has nothing to compare")
            allowed = _BY_DTYPE.get(dtype_name(wanted.dtype), tolerance)
            if not (error := relative_error(got, wanted)) <= allowed:
                raise Error(f"the numbers differ ({which}): relative error {error:.2g}, over {allowed:.0e}")
            worst = max(worst, error)
    return worst


def _sizes_to_try(names: list[str]) -> Iterator[SizeValues]:
    for first in _FIRST_SIZES if names else _FIRST_SIZES[:1]:
        yield {name: 2 + position % 2 if position else first for position, name in enumerate(names)}


def _call(executable: Loaded, inputs: list[Array], layer: Signature, sizes: SizeValues) -> tuple[Array, ...]:
    """Returns the outputs and the updated inputs. Outputs start with every bit set, to show any that is not written."""
    out = tuple(np.empty(_checked_shape(each, sizes), numpy_dtype(each.dtype)) for each in layer.with_role("output"))
    for array in out:
        array.reshape(-1).view(np.uint8).fill(0xFF)
    given = [(array.copy(), each) for array, each in zip(inputs, layer.with_role("input"), strict=True)]
    executable.enter(out if len(out) > 1 else out[0], *(len(x) if each.dtype == SIZE else x for x, each in given))
    return *out, *(array for array, each in given if each.is_updated)


def _checked_shape(argument: Argument, sizes: SizeValues) -> tuple[int, ...]:
    shape = concrete_shape(argument.shape, sizes)
    if math.prod(shape) > _MOST_ELEMENTS:
        raise Error(f"--run takes tensors of up to 2^28 elements, not {argument}")
    return shape


def _random(rng: np.random.Generator, argument: Argument, sizes: SizeValues, may_be_weights: bool) -> Array:
    """Returns random values for an argument.

    Weights are scaled as in a network, so that sums neither overflow nor saturate the activations.
    """
    shape = _checked_shape(argument, sizes)
    if argument.dtype in ("bool", "s64", SIZE):  # an s64 may be an index
        return rng.integers(0, 2, shape).astype(np.int64 if argument.dtype == "s64" else bool)
    if FORMATS[argument.dtype].is_integer:  # an s32 may be a zero point, so it keeps to 8 bits too
        return rng.integers(-128, 128, shape).astype(numpy_dtype(argument.dtype))
    scale = max(shape) ** -0.5 if may_be_weights and len(shape) > 1 and shape == argument.shape else 1
    return np.asarray(rng.standard_normal(shape, np.float32) * scale).astype(numpy_dtype(argument.dtype))
