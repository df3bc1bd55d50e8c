"""The passes for a GPU, in order."""

from ..abi.c_signature import CSignature
from ..abi.plan_workspace import PlanWorkspace
from ..attention.recognize_attention import RecognizeAttention
from ..conv.choose_winograd import ChooseWinograd
from ..fusion.fuse import Fuse
from ..ir.base import Pass
from ..normalize.normalize_contractions import NormalizeContractions
from ..pipeline import passes_until
from ..plan.bufferize import Bufferize
from ..plan.extract_kernels import ExtractKernels
from ..plan.hoist_constants import HoistConstants
from ..plan.pass_destinations import PassDestinations
from ..vector.expand_fp8 import ExpandFp8
from .branch_on_rows import BranchOnRows
from .check_for_gpu import CheckForGpu
from .decode_weights import DecodeWeights
from .expand_kernel_math import ExpandKernelMath
from .lower_kernels import LowerKernels
from .map_threads import MapThreads
from .outline_kernels import OutlineKernels
from .pipeline_tiles import PipelineTiles
from .schedule_waves import ScheduleWaves
from .select_instances import SelectInstances
from .tile_blocks import TileBlocks
from .tile_warps import TileWarps

GPU_PIPELINE: tuple[Pass, ...] = (
    # The same matrices and epilogues as for a CPU.
    *(
        step
        for step in passes_until(NormalizeContractions.name)
        if not isinstance(step, RecognizeAttention | ChooseWinograd)
    ),
    CheckForGpu(),
    DecodeWeights(),  # before fuse, which puts the scales that wait into the epilogue
    Fuse(),
    SelectInstances(),
    HoistConstants(),
    PassDestinations(),
    Bufferize(),
    ExtractKernels(),
    # Outermost first.
    BranchOnRows(),
    TileBlocks(),
    TileWarps(),
    PipelineTiles(),
    ScheduleWaves(),
    MapThreads(),
    ExpandFp8(),
    ExpandKernelMath(),
    # To kernels, and a C function that lists their launches.
    CSignature(),
    PlanWorkspace(),
    OutlineKernels(),  # the emulator runs what this leaves
    LowerKernels(),
)
