"""`gemmc.load_weights` gives every tensor of a model, from the right files, or refuses it."""

import json

import numpy as np
import pytest
from helpers import optional
from huggingface_hub.errors import EntryNotFoundError
from model_files import random_layer, write_folder, write_nbits
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import gemmc
from gemmc.files.locations import locate


def refused(path, message):
    with pytest.raises(gemmc.Error, match=message):
        dict(gemmc.load_weights(path))


def values(path):
    return {name: array.flat[0] for name, array in gemmc.load_weights(path).items()}


def write_files(folder, files):
    """Each is JSON, or a number for each tensor."""
    for name, contents in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            path.write_text(json.dumps(contents))
        else:
            save_file({key: np.full(1, value) for key, value in contents.items()}, path)
    return folder


# Safetensors


@pytest.mark.parametrize(
    ("numbers", "absent"), [([1, 2, 3], None), ([0, 1, 2], None), ([1, 3], 2), ([0, 1], 2), ([2, 3], 1)]
)
def test_shards_with_no_index_must_all_be_there(numbers, absent, tmp_path):
    write_files(tmp_path, {f"model-{each:05}-of-00003.fp16.safetensors": {str(each): each} for each in numbers})
    if absent:
        refused(tmp_path, f"lacks the shard model-{absent:05}-of-00003.fp16.safetensors")
    else:
        assert list(values(tmp_path).values()) == numbers


def test_a_link_that_leads_nowhere_is_a_missing_shard(tmp_path):
    (write_files(tmp_path, {"a.safetensors": {"a": 1}}) / "b.safetensors").symlink_to("gone")
    refused(tmp_path, "b.safetensors is not a readable")


def test_shards_that_repeat_a_tensor_must_agree(tmp_path):
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    write_files(tmp_path, {"model.safetensors.index.json": index, "1.safetensors": {"a": 1}})
    assert values(write_files(tmp_path, {"2.safetensors": {"a": 1, "b": 2}})) == {"a": 1, "b": 2}
    refused(write_files(tmp_path, {"2.safetensors": {"a": 3, "b": 2}}), "'a' has one value in 2.safetensors")


@pytest.mark.parametrize("named", ["tuned.safetensors", "more/tuned.safetensors.index.json"])
def test_the_weights_that_the_configuration_names_come_first(named, tmp_path, monkeypatch):
    files = {
        "model.safetensors": {"a": 1},
        "tuned.safetensors": {"a": 2},
        "config.json": {"transformers_weights": named},
    }
    files["more/tuned.safetensors.index.json"] = {"weight_map": {"a": "tuned.safetensors"}}
    remote, fetched = write_files(tmp_path / "remote/inner", files).parent, set()
    options = {"token": "t", "cache_dir": "c", "local_files_only": True, "force_download": False, "revision": "r"}

    def fetch(name, file, **given):
        assert (name, given) == ("a/b", options)
        if not (remote / file).exists():
            raise EntryNotFoundError(file)
        fetched.add(file)
        return str(remote / file)

    monkeypatch.setattr("gemmc.files.hub.hf_hub_download", fetch)
    assert values(locate("a/b", subfolder="inner", **options)) == {"a": 2}
    assert fetched == {f"inner/{name}" for name in ("config.json", "tuned.safetensors", named)}
    for model in "a/b", remote:
        assert locate(model, named, subfolder="inner", **options) == remote / "inner" / named


@pytest.mark.parametrize("named", ["absent.safetensors", "../model.safetensors", "adapter_model.bin", 3])
def test_named_weights_that_cannot_be_read_are_not_replaced_by_others(named, tmp_path):
    write_files(tmp_path, {"model.safetensors": {"a": 1}, "inner/model.safetensors": {"a": 1}})
    refused(
        write_folder(tmp_path / "inner", {"a": np.ones(1)}, config={"transformers_weights": named}), "transformers_w"
    )


def test_a_wrong_subfolder_or_option_is_refused(tmp_path):
    for options, message in (
        ({"subfolder": "a"}, "no subfolder 'a'"),
        ({"subfolder": 1}, "not as 1"),
        ({"x": 1}, "x is not"),
    ):
        with pytest.raises(gemmc.Error, match=message):
            locate(tmp_path, **options)


# GGUF


@pytest.mark.parametrize(
    ("tensors", "keys", "message"),
    [
        ("b", {"split.no": 0}, "has split.no 0; expected 1"),
        ("b", {"split.count": 3}, "has split.count 3; expected 2"),
        ("b", {"llama.block_count": 3}, "has llama.block_count 3"),
        ("a", {}, "'a' is in both"),
        ("", {}, "split.tensors.count of 2, but its parts hold 1"),
        ("bc", {}, "split.tensors.count of 2, but its parts hold 3"),
    ],
)
def test_the_parts_of_a_gguf_file_must_belong_together(tensors, keys, message, tmp_path):
    for number, (names, changed) in enumerate([("a", {}), (tensors, keys)]):
        writer = optional("gguf").GGUFWriter(tmp_path / f"m-0000{number + 1}-of-00002.gguf", "llama")
        for key, value in ({"split.no": number, "split.count": 2, "split.tensors.count": 2} | changed).items():
            writer.add_uint16(key, value)
        for name in names:
            writer.add_tensor(name, np.ones(2, np.float32))
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    refused(tmp_path / "m-00001-of-00002.gguf", message)


# ONNX


def tensor(value, name="w"):
    return optional("onnx").numpy_helper.from_array(np.full((2, 2), value, np.float32), name)


def graph(*initializers, nodes=(), **more):
    return optional("onnx").helper.make_graph(nodes, "g", [], [], initializers, **more)


def node(kind, *inputs, output="y", **attributes):
    return optional("onnx").helper.make_node(kind, inputs, [output], **attributes)


def saved(folder, graph, **more):
    (path := folder / "model.onnx").write_bytes(optional("onnx").helper.make_model(graph, **more).SerializeToString())
    return path


def test_subgraphs_keep_tensors_of_one_name_apart(tmp_path):
    first, second = (graph(tensor(each), tensor(7, "same"), nodes=[node("MatMul", "x", "w")]) for each in (1, 2))
    nodes = [node("If", "c", then_branch=first, else_branch=second), node("Any", name="n", bodies=[graph(tensor(3))])]
    path = saved(tmp_path, graph(nodes=nodes))
    assert values(path) == {"If_0/then_branch/w": 1, "If_0/else_branch/w": 2, "n/bodies/0/w": 3, "same": 7}
    assert {use.weight for use in gemmc.load_weights(path)._uses} == {"If_0/then_branch/w", "If_0/else_branch/w"}
    refused(saved(tmp_path, graph(tensor(1), tensor(2))), "two different tensors are named 'w'")


def test_each_branchs_codes_get_its_own_scales(tmp_path, rng):
    layers = {name: random_layer(rng, 8, 64) for name in ("then_branch", "else_branch")}
    branches = {
        name: optional("onnx").load(write_nbits(tmp_path / "a.onnx", each, "packed")).graph
        for name, each in layers.items()
    }
    weights = gemmc.load_weights(saved(tmp_path, graph(nodes=[node("If", "c", name="if", **branches)])))
    assert len(weights) == 2
    for name, layer in layers.items():
        assert_array_equal(weights[f"if/{name}/w"].dequantize(), layer.floats())


def test_a_constant_that_a_product_takes_is_a_weight(tmp_path):
    constants = [node("Constant", output=name, value=tensor(5, "")) for name in ("w", "mask")]
    assert values(saved(tmp_path, graph(nodes=[*constants, node("MatMul", "x", "w")]))) == {"w": 5}


@pytest.mark.parametrize(
    ("indices", "is_valid"), [([1, 5], True), ([[0, 1], [1, 2]], True), ([1, 6], False), ([-1, 1], False), ([1], False)]
)
def test_sparse_initializers(indices, is_valid, tmp_path):
    onnx = optional("onnx")
    stored, places = (
        onnx.numpy_helper.from_array(np.float32([3, 4]), "w"),
        onnx.numpy_helper.from_array(np.int64(indices)),
    )
    path = saved(tmp_path, graph(sparse_initializer=[onnx.helper.make_sparse_tensor(stored, places, [2, 3])]))
    if is_valid:
        assert gemmc.load_weights(path)["w"].tolist() == [[0, 3, 0], [0, 0, 4]]
    else:
        refused(path, "'w'")


def test_local_functions(tmp_path, rng):
    onnx = optional("onnx")
    packed = onnx.load(write_nbits(tmp_path / "a.onnx", random_layer(rng, 8, 64))).graph

    def calling(*nodes):
        function = onnx.helper.make_function("local", "f", ["x", "w", "scales"], ["y"], nodes, [])
        call = node("f", "x", "w", "scales", domain="local")
        return saved(tmp_path, graph(*packed.initializer, nodes=[call]), functions=[function])

    assert values(calling(node("Loop", body=graph(tensor(4, "inner")))))["inner"] == 4
    refused(calling(*packed.node), "MatMulNBits of 'w'.*outside any function")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"transB": 1}, "attribute 'transB'"), ({"weight_prepacked": 1.0}, "not a plain integer")],
)
def test_an_unknown_attribute_of_matmul_nbits_is_refused(attributes, message, tmp_path, rng):
    layer = random_layer(rng, 8, 64)
    assert list(gemmc.load_weights(write_nbits(tmp_path / "a.onnx", layer, attributes={"accuracy_level": 4}))) == ["w"]
    refused(write_nbits(tmp_path / "a.onnx", layer, attributes=attributes), message)
