"""ONNX Runtime bound to fixed buffers. Its results are f32."""

from typing import Any

import numpy as np
import onnx
import onnxruntime

from ..arrays.conversion import Array
from ..weights import subbytes
from ..weights.quantized import QuantizedWeight
from .timed_linear import STATIC_SCALE, STATIC_ZERO_POINT, TimedCall, TimedLinear, as_signed

_NBITS_BLOCKS = (256, 128, 64, 32, 16)


def onnxruntime_peer(problem: TimedLinear, threads: int, unsigned: bool = False) -> TimedCall | None:
    """Returns a call that runs the layer in ONNX Runtime, or None if that has no kernel for it.

    Static int8 with `unsigned` weights takes its one kernel that does not saturate on a CPU without VNNI.
    """
    x, w = problem.x, problem.w
    bias = None if problem.bias is None else problem.bias.astype(np.float32)
    if not isinstance(w, QuantizedWeight):
        return _session("Gemm", x, [w, bias], len(w), threads, transB=1) if x.dtype == np.float32 else None
    (n, k), (codes, zeros) = w.shape, as_signed(w)
    middle = 1 << w.bits - 1
    # Its fast kernels take groups of neighbours, and zero points that are codes.
    if codes.dtype != np.int8 or w.offset is not None or w.group_index is not None:
        return None
    if not np.isin(zeros, range(-middle, middle)).all():
        return None
    if problem.is_static:
        scale, zero_point = np.array(STATIC_SCALE, np.float32), np.array(STATIC_ZERO_POINT, np.uint8)
        shift = np.array(middle, np.uint8) if unsigned else None
        codes = codes if shift is None else codes.view(np.uint8) + shift
        return _session("MatMulIntegerToFloat", x, [codes.T, scale, w.scale[:, 0], zero_point, shift, bias], n, threads)
    block = next((size for size in _NBITS_BLOCKS if w.group_size % size == 0 and k % size == 0), None)
    if block is None:
        return None
    scale, zeros = (each.repeat(w.group_size // block, axis=1)[:, : k // block] for each in (w.scale, zeros))

    def stored(signed: Array) -> Array:
        unsigned = signed.astype(np.int8).view(np.uint8) + np.uint8(middle)
        return subbytes.pack(unsigned, w._encoding.codes)

    constants = [stored(codes).reshape(n, k // block, -1), scale, stored(zeros) if zeros.any() else None, None, bias]
    accuracy = 4 if problem.activations else 1  # 4 quantizes the activations
    attributes = {"K": k, "N": n, "bits": w.bits, "block_size": block, "accuracy_level": accuracy}
    return _session("MatMulNBits", problem.real_x(), constants, n, threads, **attributes)


def _session(op: str, x: Array, constants: list[Array | None], n: int, threads: int, **attributes: Any) -> TimedCall:
    """Returns a call that runs one ONNX op on x. A constant that is None is an optional input left out."""
    names = ["" if array is None else f"constant{position}" for position, array in enumerate(constants)]
    node = onnx.helper.make_node(op, ["x", *names], ["y"], domain="" if op == "Gemm" else "com.microsoft", **attributes)
    present = {name: array for name, array in zip(names, constants, strict=True) if array is not None}
    return bound_session([node], present, x, n, threads)


def bound_session(nodes: list[Any], constants: dict[str, Array], x: Array, n: int, threads: int) -> TimedCall:
    """Returns a call that runs the ONNX nodes on fixed buffers. They must compute "y", of n columns, from "x"."""
    y = np.empty((len(x), n), np.float32)
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)]
        for name, array in (("x", x), ("y", y))
    )
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "layer", inputs, outputs, initializers)
    versions = [onnx.helper.make_opsetid("", 19), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=versions)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    bound = session.io_binding()
    bound.bind_cpu_input("x", x)
    bound.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)

    def run(_bound_input: Array = x) -> Array:
        session.run_with_iobinding(bound)
        return y

    return run
