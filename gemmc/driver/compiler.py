"""`gemmc.compile`: checks its arguments, and builds a layer for a CPU or for a GPU."""

from ..machine.options import Blocking, Options
from ..machine.targets import is_gpu
from ..passes.core.errors import Error
from ..tuning.lookup import Budget
from .building import build_for_cpu, build_for_gpu
from .inputs import Compilable, opened
from .layer import Layer


def compile(
    graph: Compilable,
    target: str = "host",
    threads: int | None = None,
    tune: bool | float = False,
    *,
    blocking: Blocking | None = None,
    emulate: bool = False,
    instance: str | None = None,
) -> Layer:
    """Compiles a `Graph`, or a function of MLIR's linalg on tensors, into a callable layer.

    MLIR may be text, the path of a file of text or bytecode, or a module, which is left as it is.
    `tune=True` times candidate kernels first, and `tune=SECONDS` does so for at most about that long.
    `blocking` overrides the tiles for a CPU, and `instance`, a name from `gemmc instances`, for a GPU.
    """
    if is_gpu(target):
        from ..gpu.options import GpuOptions

        for_gpu = GpuOptions.checked(target, instance, emulate, threads=threads, blocking=blocking)
        with opened("compile", graph) as source:
            return Layer(build_for_gpu(source, for_gpu, Budget.checked(tune)))
    if instance is not None:
        raise Error("instance is for GPU targets; to choose a CPU's tiles, give a gemmc.Blocking as blocking")
    options = Options.checked(target, threads, blocking, emulate)
    with opened("compile", graph) as source:
        return Layer(build_for_cpu(source, options, Budget.checked(tune)))
