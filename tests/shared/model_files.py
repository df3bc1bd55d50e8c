"""Writes small model files. Codes are packed here from each format's description, with nothing of gemmc's."""

import json
from typing import NamedTuple

import numpy as np
from helpers import optional
from safetensors.numpy import save_file

# Where a block's f16 fields start. Any other bytes are a valid block.
_HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "MXFP4": (),
}
BLOCK_TYPES = sorted(_HALVES)


class Layer(NamedTuple):
    codes: np.ndarray  # [N, K]
    zeros: np.ndarray  # [N, groups]
    scales: np.ndarray
    groups: np.ndarray  # of each column
    bits: int = 4

    def floats(self):
        return (self.codes - self.zeros[:, self.groups]).astype(np.float32) * self.scales[:, self.groups]


def random_layer(rng, n, k, bits=4, group_size=32):
    groups = np.arange(k) // group_size
    shape = n, groups[-1] + 1
    scales = (rng.uniform(0.1, 0.5, shape) / 2**bits).astype(np.float16)
    return Layer(rng.integers(0, 2**bits, (n, k)), rng.integers(1, 2**bits, shape), scales, groups, bits)


def in_words(fields, bits, dtype=np.uint32):
    """Along the last axis, the first field lowest, and padded with zeros."""
    if bits == 3:  # whose fields run on from one word into the next
        stream = (fields[..., None] >> np.arange(3) & 1).astype(np.uint8).reshape(len(fields), -1)
        return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(dtype)
    count = 8 * np.dtype(dtype).itemsize // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % count)]).reshape(len(fields), -1, count)
    return (fields.astype(np.int64) << bits * np.arange(count)).sum(-1).astype(dtype)


def gptq_tensors(prefix, layer, version=1):
    return {
        prefix + "qweight": in_words(layer.codes, layer.bits).T.view(np.int32),
        prefix + "qzeros": in_words(layer.zeros.T - (version == 1), layer.bits).view(np.int32),
        prefix + "scales": layer.scales.T,
        prefix + "g_idx": layer.groups.astype(np.int32),
    }


def awq_tensors(prefix, layer):
    order = np.arange(len(layer.codes)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    codes, zeros = (in_words(each[order].T, 4).view(np.int32) for each in (layer.codes, layer.zeros))
    return {prefix + "qweight": codes, prefix + "qzeros": zeros, prefix + "scales": layer.scales.T}


def write_folder(folder, tensors, quantization=None, config=None):
    save_file({name: np.array(each, order="C") for name, each in tensors.items()}, folder / "model.safetensors")
    if config := (config or {}) | ({"quantization_config": quantization} if quantization else {}):
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_blocks(rng, kind, n, k):
    gguf = optional("gguf")
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (n, k // weights, size), np.uint8)
    for start in _HALVES.get(kind, ()):
        blocks[..., start : start + 2] = rng.normal(0, 0.01, (n, k // weights, 1)).astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(116, 124, blocks.shape[:2])
    return blocks.reshape(n, -1)


def write_blocks(path, tensors, **options):
    """`tensors` has a type and an array for each name."""
    gguf = optional("gguf")
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "bc"])
    writer.add_token_scores([0.5, 1.5])
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_nbits(path, layer, zeros=None, floats=None, has_index=False, attributes=None, **saving):
    """`y` is `x` times the layer and then times any `floats`. `zeros` is None, "packed" or "float"."""
    onnx = optional("onnx")
    (n, k), size = layer.codes.shape, int((layer.groups == 0).sum())
    codes = in_words(np.pad(layer.codes, [(0, 0), (0, -k % size)]), layer.bits, np.uint8)
    constants = {"w": codes.reshape(n, layer.scales.shape[1], -1), "scales": layer.scales.astype(np.float32)}
    if zeros:
        constants["zeros"] = (
            layer.zeros.astype(np.float32) if zeros == "float" else in_words(layer.zeros, layer.bits, np.uint8)
        )
    if has_index:
        constants["index"] = layer.groups.astype(np.int32)
    inputs = ["x", *(name if name in constants else "" for name in ("w", "scales", "zeros", "index"))]
    attributes = {"K": k, "N": n, "bits": layer.bits, "block_size": size} | (attributes or {})
    nodes = [onnx.helper.make_node("MatMulNBits", inputs, ["h"], domain="com.microsoft", **attributes)]
    constants |= {} if floats is None else {"floats": floats}
    nodes.append(
        onnx.helper.make_node(*(("Identity", ["h"]) if floats is None else ("MatMul", ["h", "floats"])), ["y"])
    )
    x, y = ([onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, None])] for name in "xy")
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    versions = [onnx.helper.make_opsetid("", 19), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph(nodes, "layer", x, y, initializers)
    onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=versions), path, **saving)
    return path
