"""Other libraries' fastest ways to a linear layer, each with its weights packed ahead of time."""

from collections.abc import Iterator
from importlib.util import find_spec

import numpy as np
from threadpoolctl import threadpool_limits

from ..arrays.conversion import Array
from ..weights.quantized import QuantizedWeight
from .problem import Problem, Run


def peers(problem: Problem, threads: int) -> Iterator[tuple[str, Run]]:
    """NumPy, and those of the others that are installed. It sets their thread counts for the whole process."""
    threadpool_limits(threads, user_api="blas")
    yield _numpy(problem)
    found = list(_installed(problem, threads))
    if not found and isinstance(problem.w, QuantizedWeight) and not problem.is_static:
        # No library has this scheme, so they run on weights that were dequantized beforehand.
        floats = Problem(problem.x, problem.real_w().astype(problem.x.dtype), problem.bias)
        found = [(f"{name}-float", run) for name, run in _installed(floats, threads)]
    yield from found


def _installed(problem: Problem, threads: int) -> Iterator[tuple[str, Run]]:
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


def _numpy(problem: Problem) -> tuple[str, Run]:
    """NumPy has fast products only from f32 up, so it gets narrower operands already widened."""
    x, w = problem.real_x(), problem.real_w().astype(np.float32).T
    bias = None if problem.bias is None else problem.bias.astype(np.float32)
    y = np.empty((len(x), w.shape[1]), np.float32)

    def run() -> Array:
        np.matmul(x, w, out=y)
        return y if bias is None else np.add(y, bias, out=y)

    is_as_given = problem.x.dtype == np.float32 and isinstance(problem.w, np.ndarray)
    return "numpy" if is_as_given else "numpy-f32", run
