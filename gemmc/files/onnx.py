"""ONNX: its initializers, with those of each `MatMulNBits` joined under the name of its codes."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..arrays.conversion import Array
from ..passes.core.errors import Error, require_count
from ..passes.core.integers import ceildiv
from ..passes.core.limits import MAX_DIMENSION
from ..passes.core.sizes import spell
from ..weights.quantized import QuantizedWeight
from .contents import DataFile, Entry, LinearNode, ModelWeights, refusing, split_bytes
from .locations import beside
from .onnx_graphs import tensors_and_products

NBITS_INPUTS = "B", "scales", "zero_points", "g_idx"  # after the activations, and before the bias
# An accuracy_level only allows the runtime to round the activations.
_DEFAULTS = {"bits": 4, "weight_prepacked": 0, "accuracy_level": 0}


def read(path: Path) -> ModelWeights:
    with refusing(f"{path} is not a readable ONNX file", DecodeError):
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
        if not model.HasField("graph") or not model.opset_import:
            raise Error("it lacks a graph or an opset")
        tensors, products = tensors_and_products(model)
        plain = {name: entry_of(tensor, path) for name, tensor in tensors.items()}
        joined, meanings = {}, dict[str, tuple[list[str], dict[str, int]]]()
        for node, inputs in (each for each in products if each.node.op_type == "MatMulNBits"):
            with refusing(f"the MatMulNBits of {node.input[1]!r:.200}"):
                _require_understood(node)
                entry, (codes, *parameters) = _nbits(node, inputs, plain), filter(None, inputs[1:5])
                joined[codes], meaning = entry, (parameters, _DEFAULTS | _attributes(node) | {"accuracy_level": 0})
                if meanings.setdefault(codes, meaning) != meaning:
                    raise Error("another node has the same codes with other scales or attributes")
        used = {name for parameters, _ in meanings.values() for name in parameters}
        entries = {name: entry for name, entry in plain.items() if name not in used} | joined
        return ModelWeights(path, entries, uses=[_use(*product) for product in products if product.inputs[1]])


def entry_of(tensor: Any, path: Path) -> Entry:
    if isinstance(tensor, onnx.SparseTensorProto):
        return _densified(tensor, path)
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


def _densified(sparse: Any, path: Path) -> Entry:
    shape, values, indices = tuple(sparse.dims), entry_of(sparse.values, path), entry_of(sparse.indices, path)
    if len(values.shape) != 1 or indices.shape not in (values.shape, (*values.shape, len(shape))):
        raise Error(f"the sparse {sparse.values.name!r:.200} does not have an index for each value")
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_DIMENSION:
        raise Error(f"the sparse {sparse.values.name!r:.200} claims the shape {spell(shape)}")

    def read() -> Array:
        stored, places = values.read(), indices.read()
        if (places < 0).any():
            raise Error("it has a negative index")
        with refusing("it cannot be made dense", MemoryError):
            dense = np.zeros(shape, stored.dtype)
        dense.reshape(-1)[places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape)] = stored
        return dense

    return Entry(shape, values.kind, read)


def _attributes(node: Any) -> dict[str, int]:
    return {each.name: each.i for each in node.attribute}


def _use(node: Any, inputs: list[str]) -> LinearNode:
    position = {"Gemm": 2, "MatMulNBits": 5}.get(node.op_type, len(inputs))
    is_transposed = node.op_type != "MatMulNBits" and not _attributes(node).get("transB")
    return LinearNode(node.name or inputs[1], inputs[1], next(iter(inputs[position:]), None), is_transposed)


def _require_understood(node: Any) -> None:
    if node.domain != "com.microsoft":
        raise Error(f"its domain is {node.domain!r:.60}; gemmc reads the one of com.microsoft")
    if any(node.input[6:]):
        raise Error(f"it has {len(node.input)} inputs; gemmc knows six")
    for each in node.attribute:
        if each.name not in ("N", "K", "block_size", *_DEFAULTS):
            raise Error(f"it has the attribute {each.name!r:.60}, which gemmc does not know")
        if each.type != onnx.AttributeProto.INT or each.ref_attr_name:
            raise Error(f"its {each.name} is not a plain integer")


def _nbits(node: Any, inputs: list[str], plain: dict[str, Entry]) -> Entry:
    names = {part: ours for part, theirs, ours in zip(NBITS_INPUTS, node.input[1:], inputs[1:], strict=False) if theirs}
    if not names.keys() >= {"B", "scales"} or not all(names.values()):
        raise Error("its codes, scales, zero points and g_idx must be initializers or constants, outside any function")
    return nbits_weight({part: plain[name] for part, name in names.items()}, _attributes(node))


def nbits_weight(parts: dict[str, Entry], given: dict[str, int]) -> Entry:
    """Joins the constant inputs of a `MatMulNBits`, which has those attributes."""
    attributes = _DEFAULTS | given
    n, k, size = (require_count(name, attributes.get(name), MAX_DIMENSION) for name in ("N", "K", "block_size"))
    if (bits := attributes["bits"]) not in (2, 4, 8):
        raise Error(f"it has {bits}-bit codes; gemmc reads 2, 4 and 8 bits")
    if attributes["weight_prepacked"]:
        raise Error("weight_prepacked is set, so its codes are in a GPU's layout")
    groups = ceildiv(k, size)
    if parts["B"].kind != "uint8":
        raise Error(f"its codes are {parts['B'].kind}, not uint8")
    has_packed_zeros = "zero_points" in parts and parts["zero_points"].kind == "uint8"
    for part in ("scales",) if has_packed_zeros else parts.keys() & {"scales", "zero_points"}:
        if parts[part].kind not in ("float32", "float16", "bfloat16"):
            raise Error(f"its {part} are {parts[part].kind}; they must be floats, though zero points may be uint8")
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
