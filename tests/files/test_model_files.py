"""`gemmc.load_weights`."""

import json
import os
import struct
import sys

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_close, linear_graph, optional, random, run_python
from huggingface_hub.errors import EntryNotFoundError
from matrix import sampled
from model_files import (
    Layer,
    awq_tensors,
    gptq_tensors,
    in_words,
    random_blocks,
    random_layer,
    write_blocks,
    write_folder,
    write_nbits,
)
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import gemmc

V1, V2, AWQ = (
    {"quant_method": "gptq"},
    {"quant_method": "gptq", "checkpoint_format": "gptq_v2"},
    {"quant_method": "awq"},
)
EXTERNAL = {"save_as_external_data": True, "location": "a.data", "size_threshold": 0}


def refused(path, message):
    with pytest.raises(gemmc.Error, match=message):
        dict(gemmc.load_weights(path))


def assert_holds(weight, layer):
    assert_array_equal(weight.codes, layer.codes)
    assert_array_equal(weight.scale, layer.scales)
    assert_array_equal(weight.dequantize(), layer.floats())


def assert_compiles(weight, floats, rng):
    x = random(rng, (3, floats.shape[1]))
    assert_close(gemmc.compile(linear_graph(weight))(x), x @ floats.T)


def test_importing_gemmc_imports_no_reader():
    modules = run_python("import gemmc, sys; print(*sys.modules)").split()
    assert not {"gguf", "onnx", "safetensors", "huggingface_hub", "torch", "ml_dtypes"}.intersection(modules)


@pytest.mark.parametrize("library", ["gguf", "onnx"])
def test_a_missing_library_names_the_extra(library, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"gemmc.files.{library}", raising=False)
    (tmp_path / f"a.{library}").touch()
    refused(tmp_path / f"a.{library}", rf"needs the package {library}.*gemmc\[files\]")


def test_what_is_not_a_model_is_refused(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    os.mkfifo(tmp_path / "pipe.gguf")
    refused(tmp_path, "has no .safetensors file")
    refused(tmp_path / "pytorch_model.bin", "pickle")
    refused(tmp_path / "pipe.gguf", "neither a regular file")
    refused(tmp_path / "absent", "not a file or folder that exists")
    refused("absent.gguf", "not a file or folder that exists")
    refused(None, "a model is a path")


# Safetensors


def test_safetensors_keep_their_types(tmp_path, rng):
    dtypes = np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int64, bool
    tensors = {np.dtype(dtype).name: (9 * random(rng, (3, 5))).astype(dtype) for dtype in dtypes}
    tensors |= {"scalar": np.array(3, np.float32), "empty": np.ones((0, 4), np.float32)}
    weights = gemmc.load_weights(write_folder(tmp_path, tensors))
    assert weights.keys() == tensors.keys() and "absent" not in weights and weights.get("absent") is None
    for name, array in weights.items():
        assert_array_equal(array, tensors[name], strict=True)
    weights["float32"][:] = 0
    assert_array_equal(weights["float32"], tensors["float32"])
    with pytest.raises(TypeError):
        weights["float32"] = 0


def test_a_file_is_read_late_and_must_not_have_changed(tmp_path):
    weights = gemmc.load_weights(write_folder(tmp_path, {"a": np.ones(4)}))
    write_folder(tmp_path, {"a": np.ones(5)})
    with pytest.raises(gemmc.Error, match="has changed since it was opened"):
        weights["a"]


def test_a_layer_may_span_shards(tmp_path, rng):
    layer = random_layer(rng, 8, 64)
    tensors = gptq_tensors("up.", layer)
    for name, array in tensors.items():
        save_file({name: array.copy()}, tmp_path / f"{name}.safetensors")
    save_file({"up.scales": np.ones(1)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}', "utf-8-sig")
    refused(tmp_path, "'up.scales' is in both")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), "utf-16")
    assert_holds(gemmc.load_weights(tmp_path)["up.weight"], layer)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"a": "../model.safetensors"}, "leads outside"),
        ({"a": "link.safetensors"}, "leads outside"),
        ({"a": "absent.safetensors"}, "'absent.safetensors', which is missing"),
        ({"b": "a.safetensors"}, "does not hold it"),
        ({"a": 3}, "weight_map must give"),
        (None, "weight_map must give"),
    ],
)
def test_a_wrong_index_is_refused(places, message, tmp_path):
    (folder := write_folder(tmp_path, {"a": np.ones(1)}) / "inner").mkdir()
    save_file({"a": np.ones(1)}, folder / "a.safetensors")
    (folder / "link.safetensors").symlink_to(tmp_path / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    refused(folder, message)


@pytest.mark.parametrize(
    ("weights", "settings"),
    [
        ("model.safetensors", {"config.json": {}}),
        ("part-1.safetensors", {"model.safetensors.index.json": {"weight_map": {"a": "part-1.safetensors"}}}),
        ("gptq_model-4bit-128g.safetensors", {"quantize_config.json": {"bits": 4, "group_size": 128}}),
    ],
)
def test_a_hub_name_fetches_the_files_it_needs_into_the_hubs_cache_of_links(weights, settings, tmp_path, monkeypatch):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    save_file({"a": np.arange(3)}, blobs / weights)
    save_file({"a": np.arange(5)}, blobs / "model.fp16.safetensors")
    for file, contents in settings.items():
        (blobs / file).write_text(json.dumps(contents))

    def fetch(name, file, revision):
        if name != "a/b" or not (blobs / file).exists():
            raise EntryNotFoundError(f"no {file}")
        if not (snapshot / file).exists():
            (snapshot / file).symlink_to(f"../blobs/{file}")
        return str(snapshot / file)

    monkeypatch.setattr("gemmc.files.hub.hf_hub_download", fetch)
    assert gemmc.load_weights("a/b")["a"].tolist() == [0, 1, 2]
    assert {path.name for path in snapshot.iterdir()} == {weights, *settings}
    refused("a/c", "cannot be fetched.*no model.safetensors")


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 1 << 42]}, "not a readable safetensors file"),
        ({"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 4]}, "not a readable safetensors file"),
        ({"dtype": "F13", "shape": [1], "data_offsets": [0, 4]}, "F13"),
        ({"dtype": "F4", "shape": [8], "data_offsets": [0, 4]}, "F4"),
    ],
)
def test_a_wrong_safetensors_header_is_refused(described, message, tmp_path):
    header = json.dumps({"a": described}).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    refused(tmp_path / "a.safetensors", message)


# GPTQ and AWQ


def test_the_zero_points_of_awq_and_of_both_gptq_versions(tmp_path):
    def first_weight(tensors, quantization):
        return gemmc.load_weights(write_folder(tmp_path, tensors, quantization))["weight"].dequantize()[0, 0]

    def layer(code, stored_zero):
        return Layer(np.full((8, 32), code), np.full((8, 1), stored_zero), np.ones((8, 1), np.float16), np.zeros(32))

    assert first_weight(awq_tensors("", layer(3, 0)), AWQ) == 3
    assert [first_weight(gptq_tensors("", layer(9, 7), version=2), each) for each in (V1, V2)] == [1, 2]
    assert first_weight(gptq_tensors("", layer(9, 15), version=2), V1) == 9


@pytest.mark.parametrize("is_act_order", [False, True])
@pytest.mark.parametrize(
    ("bits", "version", "k"), [(4, 1, 128), (4, 2, 80), (8, 1, 80), (8, 2, 32), (2, 1, 64), (3, 1, 96)]
)
@sampled
def test_gptq(bits, version, k, is_act_order, tmp_path, rng):
    layer = random_layer(rng, 64 if bits == 3 else 48, k, bits)
    layer = layer._replace(groups=rng.permutation(layer.groups)) if is_act_order else layer
    tensors = gptq_tensors("up.", layer, version) | {"up.bias": np.ones(48)}
    weights = gemmc.load_weights(write_folder(tmp_path, tensors, V1 if version == 1 else V2))
    assert sorted(weights) == ["up.bias", "up.weight"]
    assert weights["up.weight"].bits == bits
    assert_holds(weights["up.weight"], layer)
    assert_compiles(weights["up.weight"], layer.floats(), rng)


def test_gptq_with_no_g_idx_takes_a_short_group_from_the_configuration(tmp_path, rng):
    tensors = gptq_tensors("", layer := random_layer(rng, 8, 96, group_size=64))
    del tensors["g_idx"]
    assert_holds(gemmc.load_weights(write_folder(tmp_path, tensors, V1 | {"group_size": 64}))["weight"], layer)
    refused(write_folder(tmp_path, tensors, V1 | {"desc_act": True}), "has no g_idx")
    refused(write_folder(tmp_path, tensors, V1 | {"group_size": "64"}), "group_size must be a whole number")
    refused(write_folder(tmp_path, tensors, V1 | {"group_size": 32}), "the layer has 2 groups")


def test_gptqmodel_borrows_for_a_zero_point_of_zero(tmp_path, rng):
    layer = random_layer(rng, 16, 64)
    layer.zeros[[0, 1, 7, 11]] = 0
    tensors = gptq_tensors("", layer) | {"qzeros": (in_words(layer.zeros.T, 4) - np.uint32(0x11111111)).view(np.int32)}
    settings = V1 | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    assert_holds(gemmc.load_weights(write_folder(tmp_path, tensors, settings))["weight"], layer)


@pytest.mark.parametrize("release", ["2.2.0", "6.0.3", "7.0.0"])
def test_gptqmodels_3_bit_zero_points(release, tmp_path, rng):
    layer = random_layer(rng, 64, 64, 3)
    layer.zeros[[0, 10, 21]] = 0
    words = in_words((layer.zeros.T - 1) % 8, 3)
    if release < "6.1":  # it took ones from whole words, those of each third word from each first
        words = in_words(layer.zeros.T, 3) - in_words(np.ones((1, 64), int), 3)[:, ::-1]
    tensors, settings = (
        gptq_tensors("", layer) | {"qzeros": words},
        V1 | {"meta": {"quantizer": f"gptqmodel:{release}"}},
    )
    assert_holds(gemmc.load_weights(write_folder(tmp_path, tensors, settings))["weight"], layer)
    refused(write_folder(tmp_path, tensors, V1 | {"meta": {"quantizer": "gptqmodel"}}), "does not name its version")


@pytest.mark.parametrize("settings", [None, AWQ | {"version": "GEMM"}, {"w_bit": 4, "q_group_size": 32}])
def test_awq(settings, tmp_path, rng):
    layer = random_layer(rng, 24, 64)
    assert_holds(gemmc.load_weights(write_folder(tmp_path, awq_tensors("up.", layer), settings))["up.weight"], layer)


@pytest.mark.parametrize(
    ("settings", "changed", "message"),
    [
        (None, {}, "no configuration says which"),
        (V1 | {"checkpoint_format": "marlin"}, {}, "marlin"),
        (V2 | {"format": "gptq"}, {}, "gptq and gptq_v2'"),
        ({"quant_method": "hqq"}, {}, "hqq"),
        (AWQ | {"version": "gemv"}, {}, "'gemv' layout"),
        (AWQ, {}, "in AWQ's gemm layout, scales has shape"),
        (V1, {"qzeros": np.zeros((2, 3), np.int32)}, "3-bit codes fill words three at a time"),
        (V1, {"qzeros": np.zeros((2, 5), np.int32)}, "5-bit codes"),
        (V1, {"qzeros": np.zeros((1, 4), np.int32)}, "qzeros has shape"),
        (V1, {"qweight": np.zeros((8, 32), np.int16)}, "qweight is int16"),
        (V1, {"scales": np.ones(32, np.float16)}, "needs a matrix named scales"),
        (V1, {"scales": np.full((2, 32), np.nan, np.float16)}, "must be finite"),
        (V1, {"g_idx": np.arange(64, dtype=np.int32) // 32 * 7}, "group_index"),
        (V1, {"weight": np.ones(1)}, "plain weight too"),
    ],
)
def test_packed_layers_that_cannot_be_read_are_refused(settings, changed, message, tmp_path, rng):
    refused(write_folder(tmp_path, gptq_tensors("", random_layer(rng, 32, 64)) | changed, settings), message)


def test_configurations_must_agree_and_be_json(tmp_path, rng):
    write_folder(tmp_path, gptq_tensors("", random_layer(rng, 8, 32)), V2)
    for text, message in ('{"checkpoint_format": "gptq"}', "but config.json"), ("[]", "list"), ("{", "not a JSON"):
        (tmp_path / "quantize_config.json").write_text(text)
        refused(tmp_path, message)


# GGUF


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_gguf_floats(kind, tmp_path, rng):
    gguf, floats = optional("gguf"), random(rng, (2, 3, 5), kind.lower())
    stored = gguf.quantize(floats.astype(np.float32), gguf.GGMLQuantizationType[kind])
    weights = gemmc.load_weights(write_blocks(tmp_path / "a.gguf", {"w": (kind, stored)}))
    assert_array_equal(weights["w"], floats, strict=True)


def test_a_split_gguf_is_read_whole(tmp_path):
    write_blocks(tmp_path / "a.gguf", {name: ("F32", np.ones(2, np.float32)) for name in "xyz"}, split_max_tensors=2)
    assert list(gemmc.load_weights(tmp_path / "a-00001-of-00002.gguf")) == ["x", "y", "z"]
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    refused(tmp_path / "a-00001-of-00002.gguf", "which is missing")


def test_other_gguf_is_refused_by_name(tmp_path, rng):
    refused(
        write_blocks(tmp_path / "a.gguf", {"w": ("Q8_K", random_blocks(rng, "Q8_K", 1, 256))}), "'w' has the type Q8_K"
    )
    refused(write_blocks(tmp_path / "b.gguf", {}, endianess=optional("gguf").GGUFEndian.BIG), "big-endian")


@pytest.mark.parametrize(
    ("after", "skipped", "value", "message"),
    [
        (b"GGUF", 4, 1 << 60, "claims .* tensors or keys"),
        (b"GGUF", 12, 1 << 60, "claims .* tensors or keys"),
        (b"GGUF", 20, 1 << 60, "truncated or its header is wrong"),
        (b"ggml.tokens", 8, 1 << 60, "claims an array"),
        (b"ggml.tokens", 16, (1 << 64) - 8, "truncated or its header is wrong"),
        (b"ggml.scores", 8, 1 << 60, "truncated or its header is wrong"),
        (b"up.weight", 4, 1 << 63, "truncated or its header is wrong"),
        (b"up.weight", 4, 33, "not a multiple"),
        (b"up.weight", 20, 999, "the type number 999"),
        (b"up.weight", 24, (1 << 64) - 32, "overflow"),
    ],
)
def test_a_gguf_header_that_lies_is_refused(after, skipped, value, message, tmp_path, rng):
    path = write_blocks(tmp_path / "a.gguf", {"up.weight": ("Q4_0", random_blocks(rng, "Q4_0", 2, 64))})
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skipped, value)
    path.write_bytes(data)
    refused(path, message)


# ONNX


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(("bits", "k"), [(4, 96), (4, 75), (8, 96), (2, 96)])
def test_matmul_nbits(bits, k, zeros, tmp_path, rng):
    layer = random_layer(rng, 5, k, bits)
    layer = layer._replace(
        zeros={None: 0 * layer.zeros + 2 ** (bits - 1), "float": layer.zeros - 0.25}.get(zeros, layer.zeros)
    )
    weights = gemmc.load_weights(path := write_nbits(tmp_path / "a.onnx", layer, zeros))
    assert list(weights) == ["w"]
    assert_holds(weights["w"], layer)
    if bits == 4 or zeros != "float":  # which its CPU kernel lacks
        [product] = optional("onnxruntime").InferenceSession(path).run(None, {"x": np.eye(k, dtype=np.float32)})
        assert_close(weights["w"].dequantize(), product.T)


def test_matmul_nbits_with_g_idx_external_data_and_far_zero_points(tmp_path, rng):
    layer, floats = random_layer(rng, 8, 128), random(rng, (8, 3))
    layer = layer._replace(groups=rng.permutation(layer.groups), zeros=4 * layer.zeros - 20)
    weights = gemmc.load_weights(path := write_nbits(tmp_path / "a.onnx", layer, "float", floats, True, **EXTERNAL))
    assert_holds(weights["w"], layer)
    assert_array_equal(weights["floats"], floats, strict=True)
    [product] = optional("onnxruntime").InferenceSession(path).run(None, {"x": np.eye(128, dtype=np.float32)})
    assert_close(weights["w"].dequantize().T @ floats, product)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"bits": 3}, "3-bit codes"),
        ({"K": 1 << 20}, "expected 8 rows of"),
        ({"block_size": 0}, "block_size must be"),
        ({"weight_prepacked": 1}, "GPU's layout"),
    ],
)
def test_a_wrong_matmul_nbits_is_refused(attributes, message, tmp_path, rng):
    refused(write_nbits(tmp_path / "a.onnx", random_layer(rng, 8, 64), attributes=attributes), message)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../a.data", "leads outside"),
        ("location", "{outside}/a.data", "leads outside"),
        ("location", "b.data", "is missing"),
        ("length", str(1 << 50), "which has only"),
        ("offset", "-1", "offset"),
        ("dims", 1 << 50, "claims the shape"),
        ("data_type", 99, "type number 99"),
    ],
)
def test_a_wrong_initializer_is_refused(key, value, message, tmp_path, rng):
    onnx = optional("onnx")
    (tmp_path / "inner").mkdir()
    path = write_nbits(tmp_path / "inner/a.onnx", random_layer(rng, 8, 64), **EXTERNAL)
    (tmp_path / "a.data").write_bytes((tmp_path / "inner/a.data").read_bytes())
    tensor = (model := onnx.load(path, load_external_data=False)).graph.initializer[0]
    if isinstance(value, str):
        next(each for each in tensor.external_data if each.key == key).value = value.format(outside=tmp_path)
    else:
        tensor.MergeFrom(onnx.TensorProto(**{key: [value] if key == "dims" else value}))
    path.write_bytes(model.SerializeToString())
    refused(path, message)


@pytest.mark.parametrize("format", ["safetensors", "gguf", "onnx"])
def test_a_truncated_file_is_refused_when_it_is_opened(format, tmp_path, rng):
    path = tmp_path / f"model.{format}"
    if format == "gguf":
        write_blocks(path, {"w": ("Q4_0", random_blocks(rng, "Q4_0", 16, 32))})
    elif format == "onnx":
        write_nbits(path, random_layer(rng, 2, 32))
    else:
        write_folder(tmp_path, {"w": np.ones(9)})
    # ONNX has no overall length, so a cut just before the last opset would leave all the weights whole.
    for length in reversed(range(path.stat().st_size - 20 * (format == "onnx"))):
        os.truncate(path, length)
        with pytest.raises(gemmc.Error, match=f"(?i)is not a readable {format} file"):
            gemmc.load_weights(path)
