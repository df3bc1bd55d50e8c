"""Other libraries' fastest ways to a linear layer, each with its weights packed ahead of time."""

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_limits

from ..arrays.conversion import Array
from ..weights.quantized import QuantizedWeight
from .timed_linear import TimedCall, TimedLinear

_THEIR_ENCODINGS = "s8", "u8", "s4", "u4"  # those that PyTorch or ONNX Runtime has a kernel for


def peers(problem: TimedLinear, threads: int) -> Iterator[tuple[str, TimedCall]]:
    """Yields a name and a call for NumPy and each installed peer. Sets their thread counts for the whole process."""
    threadpool_limits(threads, user_api="blas")
    yield _numpy(problem)
    found = list(_installed(problem, threads))
    if not found and isinstance(problem.w, QuantizedWeight) and not problem.is_static:
        # No library has this scheme, so they run on weights that were dequantized beforehand.
        floats = TimedLinear(problem.x, problem.real_w().astype(problem.x.dtype), problem.bias)
        found = [(f"{name}-float", run) for name, run in _installed(floats, threads)]
    yield from found


def _installed(problem: TimedLinear, threads: int) -> Iterator[tuple[str, TimedCall]]:
    if isinstance(problem.w, QuantizedWeight) and problem.w.encoding not in _THEIR_ENCODINGS:
        return
    if find_spec("torch"):
        from .torch_peers import torch_peers

        yield from torch_peers(problem, threads)
    fits_protobuf = problem.w.nbytes < 2**31 - 2**27
    if fits_protobuf and find_spec("onnx") and find_spec("onnxruntime"):
        from .onnx_peers import onnxruntime_peer

        if run := onnxruntime_peer(problem, threads):
            yield "onnxruntime", run
        if problem.is_static and (run := onnxruntime_peer(problem, threads, unsigned=True)):
            yield "onnxruntime-u8", run


def _numpy(problem: TimedLinear) -> tuple[str, TimedCall]:
    """Returns NumPy's name and call. Narrow operands are widened first, since it is fast only from f32 up."""
    x, w = problem.real_x(), problem.real_w().astype(np.float32).T
    bias = None if problem.bias is None else problem.bias.astype(np.float32)
    y = np.empty((len(x), w.shape[1]), np.float32)

    def run() -> Array:
        np.matmul(x, w, out=y)
        return y if bias is None else np.add(y, bias, out=y)

    is_as_given = problem.x.dtype == np.float32 and isinstance(problem.w, np.ndarray)
    return "numpy" if is_as_given else "numpy-f32", run
