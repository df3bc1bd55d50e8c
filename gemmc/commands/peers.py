"""Other libraries' fastest ways to a linear layer, each with its weights packed ahead of time."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from ..arrays import Array
from ..dtypes import dtype_name, numpy_dtype

Run = Callable[[], Any]


class Problem(NamedTuple):
    x: Array
    w: Array
    bias: Array | None


def peers(problem: Problem, threads: int) -> Iterator[tuple[str, Run]]:
    """NumPy, and those of the others that are installed. It sets their thread counts for the whole process."""
    threadpool_limits(threads, user_api="blas")
    yield _numpy(problem)
    if importlib.util.find_spec("torch"):
        yield from _torch(problem, threads)
    fits_protobuf = problem.w.nbytes < 2**31 - 2**20
    if problem.x.dtype == np.float32 and fits_protobuf and all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        yield "onnxruntime", _onnxruntime(problem, threads)


def _numpy(problem: Problem) -> tuple[str, Run]:
    """NumPy has fast products only from f32 up, so it gets narrower operands already widened."""
    x, w = problem.x.astype(np.float32), problem.w.astype(np.float32).T
    bias = None if problem.bias is None else problem.bias.astype(np.float32)
    y = np.empty((len(x), w.shape[1]), np.float32)

    def run() -> Array:
        np.matmul(x, w, out=y)
        return y if bias is None else np.add(y, bias, out=y)

    return "numpy" if problem.x.dtype == np.float32 else "numpy-f32", run


def _torch(problem: Problem, threads: int) -> Iterator[tuple[str, Run]]:
    import torch

    torch.set_num_threads(threads)
    dtype = dtype_name(problem.x.dtype)
    element = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[dtype]
    x, w, bias = (None if a is None else torch.tensor(a.astype(numpy_dtype("f32"))).to(element) for a in problem)
    assert x is not None and w is not None
    yield "torch", partial(torch.nn.functional.linear, x, w, bias)

    onednn = torch.ops.mkldnn
    if torch.backends.mkldnn.is_available() and (
        dtype == "f32" or (onednn._is_mkldnn_bf16_supported if dtype == "bf16" else onednn._is_mkldnn_fp16_supported)()
    ):
        reordered = onednn._reorder_linear_weight(w, len(x))
        yield "onednn", partial(onednn._linear_pointwise.default, x, reordered, bias, "none", [], "")
    if dtype == "f16" and "fbgemm" in torch.backends.quantized.supported_engines:
        # Its weights are f16, and its activations and results f32.
        prepacked = torch.ops.quantized.linear_prepack_fp16(w.float(), None if bias is None else bias.float())
        yield "fbgemm", partial(torch.ops.quantized.linear_dynamic_fp16.default, x.float(), prepacked)


def _onnxruntime(problem: Problem, threads: int) -> Run:
    import onnx
    import onnxruntime

    constants = {"w": problem.w} | ({} if problem.bias is None else {"bias": problem.bias})
    y = np.empty((len(problem.x), len(problem.w)), np.float32)
    declare = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    inputs, outputs = [declare("x", shape=problem.x.shape)], [declare("y", shape=y.shape)]
    node = onnx.helper.make_node("Gemm", ["x", *constants], ["y"], transB=1)
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph([node], "linear", inputs, outputs, initializers)
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 19)])

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    bound = session.io_binding()
    bound.bind_cpu_input("x", problem.x)
    bound.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def run() -> Array:
        session.run_with_iobinding(bound)
        return y

    return run
