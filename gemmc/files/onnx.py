"""ONNX: its initializers, with those of each `MatMulNBits` joined under the name of its codes."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..arrays import Array
from ..passes.support.blocking import ceildiv
from ..passes.support.errors import Error, require_count
from ..passes.support.limits import MAX_DIMENSION
from ..passes.support.sizes import spell
from ..weights import QuantizedWeight
from .contents import DataFile, Entry, ModelWeights, Use, refusing, split_bytes
from .locations import beside

_NBITS_INPUTS = "B", "scales", "zero_points", "g_idx"  # after the activations, and before the bias
_PRODUCTS = "MatMul", "FusedMatMul", "Gemm", "MatMulNBits", "MatMulInteger"


def read(path: Path) -> ModelWeights:
    with refusing(f"{path} is not a readable ONNX file", DecodeError):
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
        if not model.HasField("graph") or not model.opset_import:
            raise Error("it lacks a graph or an opset")
        graphs = list(_with_subgraphs(model.graph))
        plain = {tensor.name: _entry(tensor, path) for graph in graphs for tensor in graph.initializer}
        products = [node for graph in graphs for node in graph.node if node.op_type in _PRODUCTS]
        products = [node for node in products if node.input[1] in plain]
        joined, parts = {}, dict[str, list[str]]()
        for node in (each for each in products if each.op_type == "MatMulNBits"):
            codes, *parameters = node.input[1:5]
            with refusing(f"the MatMulNBits of {codes!r:.200}"):
                joined[codes], parameters = _nbits(node, plain), [name for name in parameters if name]
                if parts.setdefault(codes, parameters) != parameters:
                    raise Error("another node has the same codes with other scales")
        used = {name for names in parts.values() for name in names}
        entries = {name: entry for name, entry in plain.items() if name not in used} | joined
        return ModelWeights(path, entries, uses=[_use(node) for node in products])


def _with_subgraphs(graph: Any) -> Iterator[Any]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from _with_subgraphs(attribute.g)


def _entry(tensor: Any, path: Path) -> Entry:
    shape, external, size = tuple(tensor.dims), None, tensor.ByteSize()
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"{tensor.name!r:.200} has the type number {tensor.data_type}, which is unknown")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if onnx.external_data_helper.uses_external_data(tensor):
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        data, start = DataFile(beside(path, place.location)), place.offset or 0
        size = place.length or min(data.size - start, math.prod(shape) * dtype.itemsize)
        external = data.reader(start, np.dtype(np.uint8), (size,))
    if min(shape, default=0) < 0 or math.prod(shape) > 4 * size:  # the narrowest types have two bits
        raise Error(f"{tensor.name!r:.200} claims the shape {spell(shape)}, but has only {size} bytes")

    def read() -> Array:
        if external is None:
            return np.array(onnx.numpy_helper.to_array(tensor))
        whole = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=external().tobytes())
        return np.array(onnx.numpy_helper.to_array(whole))

    return Entry(shape, dtype.name, read)


def _attributes(node: Any) -> dict[str, int]:
    return {each.name: each.i for each in node.attribute}


def _use(node: Any) -> Use:
    position = {"Gemm": 2, "MatMulNBits": 5}.get(node.op_type, len(node.input))
    is_transposed = node.op_type != "MatMulNBits" and not _attributes(node).get("transB")
    return Use(node.name or node.input[1], node.input[1], next(iter(node.input[position:]), None), is_transposed)


def _nbits(node: Any, plain: dict[str, Entry]) -> Entry:
    attributes = _attributes(node)
    n, k, size = (require_count(name, attributes.get(name), MAX_DIMENSION) for name in ("N", "K", "block_size"))
    if (bits := attributes.get("bits", 4)) not in (2, 4, 8):
        raise Error(f"it has {bits}-bit codes; gemmc reads 2, 4 and 8 bits")
    if attributes.get("weight_prepacked"):
        raise Error("weight_prepacked is set, so its codes are in a GPU's layout")
    names = {part: name for part, name in zip(_NBITS_INPUTS, node.input[1:], strict=False) if name}
    if "scales" not in names or not plain.keys() >= set(names.values()):
        raise Error("its scales, zero points and g_idx must be initializers")
    parts, groups = {part: plain[name] for part, name in names.items()}, ceildiv(k, size)
    if parts["B"].kind != "uint8":
        raise Error(f"its codes are {parts['B'].kind}, not uint8")
    has_packed_zeros = "zero_points" in parts and parts["zero_points"].kind == "uint8"
    widths = {"B": groups * size * bits // 8, "scales": groups}
    widths["zero_points"] = ceildiv(groups * bits, 8) if has_packed_zeros else groups
    for part in widths.keys() & parts.keys():  # older files flatten them
        if math.prod(parts[part].shape) != n * widths[part]:
            raise Error(
                f"its {part} has shape {spell(parts[part].shape)}; "
                f"expected {n} rows of {widths[part]} for K = {k} and blocks of {size}"
            )

    def read() -> QuantizedWeight:
        rows = {part: parts[part].read().reshape(n, -1) for part in widths.keys() & parts.keys()}
        scale, zeros, offset = rows["scales"], rows.get("zero_points", np.array(1 << bits - 1)), None
        if has_packed_zeros:
            zeros = split_bytes(zeros, bits)[:, :groups]
        elif zeros.min() < 0 or zeros.max() > 1 << bits:  # as HQQ gives a block whose weights have one sign
            offset, zeros = -zeros.astype(np.float32) * scale.astype(np.float32), np.array(0)
        codes, index = split_bytes(rows["B"], bits)[:, :k], parts["g_idx"].read()[:k] if "g_idx" in parts else None
        return QuantizedWeight(codes, scale, zeros, offset, max(bits, 4), size, group_index=index)

    return Entry((n, k), f"NBits{bits}", read, is_quantized=True)
