"""The passes in order, and the loop that runs any list of them."""

import shlex
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from .abi.c_signature import CSignature
from .abi.lower_to_llvm import LowerToLLVM
from .abi.outline_threads import OutlineThreads
from .abi.plan_workspace import PlanWorkspace
from .abi.return_faults import ReturnFaults
from .abi.time_kernels import TimeKernels
from .amx.emulate_amx import EmulateAmx
from .amx.lower_amx import LowerAmx
from .amx.outline_tiles import OutlineTiles
from .amx.split_few_rows import SplitFewRows
from .attention.recognize_attention import RecognizeAttention
from .attention.tile_attention import TileAttention
from .conv.choose_winograd import ChooseWinograd
from .conv.expand_depthwise import ExpandDepthwise
from .conv.gather_windows import GatherWindows
from .conv.join_groups import JoinGroups
from .conv.split_transposed import SplitTransposed
from .conv.winograd_on_codes import WinogradOnCodes
from .core.errors import Error, InternalError
from .dialect.ops import verify_dialect
from .experts.add_choices import AddChoices
from .experts.recognize_experts import RecognizeExperts
from .experts.tile_experts import TileExperts
from .fusion.fuse import Fuse
from .fusion.group_gemms import GroupGemms
from .fusion.group_rows import GroupRows
from .fusion.tabulate_bytes import TabulateBytes
from .ir.base import Pass
from .ir.mlir import PassManager, ir
from .ir.parsing import as_refusal
from .normalize.check_input import CheckInput
from .normalize.fold_sizes import FoldSizes
from .normalize.generalize import Generalize
from .normalize.guard_bodies import GuardBodies
from .normalize.infer_signature import InferSignature
from .normalize.isolate_contractions import IsolateContractions
from .normalize.mark_untuned import MarkUntuned
from .normalize.normalize_contractions import NormalizeContractions
from .normalize.normalize_reductions import NormalizeReductions
from .normalize.normalize_views import NormalizeViews
from .normalize.resolve_symbols import ResolveSymbols
from .normalize.widen_storage import WidenStorage
from .plan.bufferize import Bufferize
from .plan.decode_activations import DecodeActivations
from .plan.extract_kernels import ExtractKernels
from .plan.gather_packed import GatherPacked
from .plan.hoist_constants import HoistConstants
from .plan.pack_weights import PackWeights
from .plan.pad_rows import PadRows
from .plan.pass_destinations import PassDestinations
from .plan.select_instruction import SelectInstruction
from .quantize.factor_scales import FactorScales
from .tile.decode_panels import DecodePanels
from .tile.dot_few_columns import DotFewColumns
from .tile.read_in_place import ReadInPlace
from .tile.share_micro_kernels import ShareMicroKernels
from .tile.slide_windows import SlideWindows
from .tile.split_row_classes import SplitRowClasses
from .tile.stream_panels import StreamPanels
from .tile.tile_cache import TileCache
from .tile.tile_registers import TileRegisters
from .tile.tile_rows import TileRows
from .tile.tile_threads import TileThreads
from .tile.tile_transposes import TileTransposes
from .tile.tile_winograd import TileWinograd
from .vector.expand_fp8 import ExpandFp8
from .vector.expand_math import ExpandMath
from .vector.lower_contraction import LowerContraction
from .vector.lower_decode import LowerDecode
from .vector.lower_dots import LowerDots
from .vector.lower_pack import LowerPack
from .vector.lower_transpose import LowerTranspose
from .vector.lower_untuned import LowerUntuned
from .vector.lower_windows import LowerWindows
from .vector.vectorize import Vectorize

FOR_THE_GRAPH: tuple[Pass, ...] = (
    # From any accepted input to matrices: contractions with epilogues, and elementwise kernels.
    ResolveSymbols(),
    CheckInput(),
    Generalize(),
    IsolateContractions(),  # before infer-signature, which reads each convolution's geometry
    InferSignature(),
    FoldSizes(),
    RecognizeExperts(),
    GuardBodies(),
    RecognizeAttention(),
    WidenStorage(),
    MarkUntuned(),
    SplitTransposed(),
    ExpandDepthwise(),
    ChooseWinograd(),
    GatherWindows(),
    NormalizeReductions(),
    NormalizeViews(),  # after those two, which read a padded image without storing it
    NormalizeContractions(),
    FactorScales(),  # before fuse, which puts what it takes out into the epilogue
    JoinGroups(),
    WinogradOnCodes(),
    Fuse(),
    TabulateBytes(),
    AddChoices(),
    GroupGemms(),
    # The instruction fixes the layout, and the layout fixes what can be done ahead of time.
    SelectInstruction(),
    PackWeights(),
    GatherPacked(),
    DecodeActivations(),
    HoistConstants(),
    GroupRows(),  # after hoist-constants, which would part a group
    PassDestinations(),
    Bufferize(),
    PadRows(),
    ExtractKernels(),
)
# Each of these works within one function, so that kernels can be compiled apart.
FOR_EACH_KERNEL: tuple[Pass, ...] = (
    TimeKernels(),
    # Outermost first: each level sizes its blocks by what the one above left it.
    TileRows(),
    SlideWindows(),
    TileTransposes(),
    SplitRowClasses(),
    TileThreads(),
    TileExperts(),  # which does its own threads, and leaves plain GEMMs
    TileWinograd(),  # and so does this
    DotFewColumns(),
    ReadInPlace(),
    SplitFewRows(),
    StreamPanels(),
    DecodePanels(),  # a thread's rows decide it, and it decides the size of a cache block
    TileCache(),
    TileAttention(),  # which does its own threads and cache blocks, and leaves GEMMs
    TileRegisters(),
    # From linalg and micro-kernels to vectors. The micro-kernels go last, since they unroll into most of the code.
    LowerAmx(),
    LowerDots(),
    LowerPack(),
    LowerTranspose(),
    LowerWindows(),
    Vectorize(),
    LowerUntuned(),
    ShareMicroKernels(),  # after lower-amx, since tiles are configured for a whole function
    LowerContraction(),
    LowerDecode(),
    ExpandFp8(),
    ExpandMath(),  # after everything that converts between float types
    # To a C function.
    CSignature(),
    PlanWorkspace(),  # needs the sizes as arguments, and the parallel loops still in place
    OutlineThreads(),
    OutlineTiles(),
    ReturnFaults(),
    EmulateAmx(),  # last, so that everything before it is what real AMX runs
    LowerToLLVM(),
)
PIPELINE = *FOR_THE_GRAPH, *FOR_EACH_KERNEL

Observer = Callable[[Pass], AbstractContextManager[object]]  # is entered round each pass


class Upstream(Pass):
    """One of upstream MLIR's passes, or a nest of them, in its pipeline syntax."""

    text: str

    def __post_init__(self) -> None:
        self._manager()

    def _manager(self) -> PassManager:
        """Parses the text. A pass on functions is nested as `mlir-opt` nests it."""
        for nest in "builtin.module({})", "builtin.module(func.func({}))":
            try:
                return PassManager.parse(nest.format(self.text))
            except ValueError as error:
                reason = str(error).strip()
            if "restricted to 'func.func'" not in reason:
                break
        raise Error(f"cannot make a pass of {self.text!r:.80}: {reason.splitlines()[0]}")

    def configured_by(self, module: ir.Module) -> "Upstream":
        return self

    def run(self, module: ir.Module) -> None:
        try:
            self._manager().run(module.operation)
        except ir.MLIRError as error:
            raise as_refusal(error) from None

    def __str__(self) -> str:
        return self.text


def passes_until(name: str, pipeline: tuple[Pass, ...] = PIPELINE) -> tuple[Pass, ...]:
    names = [step.name for step in pipeline]
    if not isinstance(name, str) or name not in names:
        raise Error(f"there is no pass {name!r:.60} in the pipeline; it has {', '.join(names)}")
    return pipeline[: names.index(name) + 1]


def run_passes(
    module: ir.Module, passes: Sequence[Pass], watch: Observer = nullcontext, verify_each: bool = False
) -> None:
    """Runs the passes on `module`. A failure that is not a refusal is gemmc's own, and leaves a reproducer.

    To verify after each pass takes a quarter of a compile. So by default the IR is verified only where upstream's code
    takes it over, and after a failure the passes run again, verified, to find the one at fault.
    """
    original = module.operation.clone(ip=False)
    for count, step in enumerate(passes, 1):
        with watch(step):
            try:
                step.configured_by(module).run(module)
                if verify_each or count == len(passes):
                    _verify(module, step)
            except Error:
                raise
            except Exception as fault:
                if not verify_each:
                    run_passes(ir.Module.parse(str(original)), passes[:count], verify_each=True)
                flag = f"--pass-pipeline=builtin.module({','.join(map(str, passes[:count]))})"
                raise internal_error(f"the pass {step}", fault, str(original), [flag]) from fault


def _verify(module: ir.Module, last: Pass) -> None:
    module.operation.verify()
    try:
        if not isinstance(last, LowerToLLVM):
            verify_dialect(module)
    except Error as fault:  # the pass's own, since its input was sound
        raise ValueError(str(fault)) from None


def internal_error(where: str, fault: Exception, source: str, flags: Sequence[str]) -> InternalError:
    """Saves `source`, on which `gemmc-opt` with `flags` fails in the same way."""
    message = f"internal failure in {where}: {type(fault).__name__}: {str(fault).strip():.2000}"
    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="gemmc-", suffix=".mlir", delete=False) as file:
            file.write(f"// RUN: gemmc-opt %s {shlex.join(flags)}\n{source}")
    except OSError as error:
        return InternalError(f"{message}\nNo reproducer could be saved: {error}")
    command = shlex.join(["gemmc-opt", file.name, *flags])
    return InternalError(f"{message}\nThis is a bug in gemmc. To reproduce it: {command}")
