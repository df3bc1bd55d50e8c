"""Each key of a GPTQ or AWQ configuration, and each tensor of a packed layer, is obeyed, harmless or refused."""

import json

import numpy as np
import pytest
from model_files import awq_tensors, gptq_tensors, random_layer, write_folder
from numpy.testing import assert_array_equal

import gemmc
from gemmc.files.packed_layers import quantization_settings

GPTQ, AWQ = ({"quant_method": method, "bits": 4, "group_size": 32} for method in ("gptq", "awq"))
PACKERS = {"gptq": gptq_tensors, "awq": awq_tensors}
# The keys that each tool writes.
AUTOGPTQ = {"damp_percent": 0.1, "desc_act": True, "static_groups": False, "sym": True, "true_sequential": True}
AUTOGPTQ |= {"model_name_or_path": None, "model_file_base_name": "model", "is_marlin_format": False}
TRANSFORMERS = {"batch_size": 1, "block_name_to_quantize": "model.layers", "cache_block_outputs": True, "dataset": "c4"}
TRANSFORMERS |= {"exllama_config": {"version": 1}, "use_exllama": True, "use_cuda_fp16": False, "model_seqlen": 2048}
GPTQMODEL = {"lm_head": False, "method": "gptq", "format": "gptq", "checkpoint_format": "gptq", "pack_dtype": "int32"}
GPTQMODEL |= {"dynamic": {"-:.*gate": {}}, "meta": {"quantizer": ["gptqmodel:5.6.0"], "v2": False}, "adapter": None}
AUTOROUND = {"autoround_version": "0.4.7", "data_type": "int", "iters": 200, "lr": 0.005, "minmax_lr": 0.005}
AUTOROUND |= {"amp": True, "scale_dtype": "torch.float16", "act_bits": 16, "act_dynamic": True, "super_bits": None}
AUTOAWQ = {"version": "gemm", "zero_point": True, "modules_to_not_convert": ["gate"]}


def floats(folder, tensors, settings):
    return gemmc.load_weights(write_folder(folder, tensors, settings))["up.weight"].dequantize()


@pytest.mark.parametrize(
    "settings",
    [
        *(GPTQ | each for each in (AUTOGPTQ, TRANSFORMERS, GPTQMODEL, AUTOROUND)),
        *(AWQ | AUTOAWQ | each for each in ({}, AUTOROUND, {"backend": "autoawq", "do_fuse": False})),
    ],
)
def test_what_the_quantizers_write_opens(settings, tmp_path, rng):
    layer = random_layer(rng, 16, 64)
    tensors = PACKERS[settings["quant_method"]]("up.", layer) | {"act.scales": np.ones(16), "upper.weight": np.ones(1)}
    assert_array_equal(floats(tmp_path, tensors, settings), layer.floats())


@pytest.mark.parametrize("base", [GPTQ, AWQ])
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"a_key_of_next_year": False}, "a_key_of_next_year"),
        ({"rotation": "hadamard"}, "rotation"),
        ({"adapter": {"name": "lora", "rank": 32}}, "adapter"),
        ({"pack_dtype": "int16"}, "pack_dtype"),
        ({"act_bits": 8}, "act_bits"),
        ({"data_type": "mx_fp"}, "data_type"),
        ({"static_kv_dtype": "fp8"}, "static_kv_dtype"),
        ({"backend": "llm-awq"}, "backend"),
        ({"version": "marlin"}, "version"),
        ({"is_marlin_format": True}, "marlin"),
        ({"bits": 8}, "bits"),
        ({"w_bit": 8}, "w_bit"),
        ({"group_size": 16}, "group_size"),
        ({"group_size": -1}, "group_size"),
        ({"dynamic": {"+:up": {"format": "gptq_v2"}}}, "'\\+:up' sets format"),
        ({"dynamic": {"+:up": {"adapter": {"rank": 8}}}}, "adapter"),
        ({"dynamic": {"+:up": 8}}, "dynamic"),
        ({"dynamic": ["up"]}, "dynamic"),
    ],
)
def test_other_settings_are_refused_by_name(base, changed, message, tmp_path, rng):
    with pytest.raises(gemmc.Error, match=f"(: |json has ).*{message}"):
        floats(tmp_path, PACKERS[base["quant_method"]]("up.", random_layer(rng, 16, 64)), base | changed)


def test_a_null_hides_nothing_in_the_quantizers_own_file(tmp_path, rng):
    (tmp_path / "quantize_config.json").write_text('{"rotation": "random"}')
    with pytest.raises(gemmc.Error, match="sets rotation to 'random'"):
        floats(tmp_path, gptq_tensors("up.", random_layer(rng, 8, 32)), GPTQ | {"rotation": None})


def test_dynamic_settings_are_chosen_by_a_layers_shapes(tmp_path, rng):
    tensors = gptq_tensors("up.", layer := random_layer(rng, 8, 96, bits=8, group_size=64))
    del tensors["up.g_idx"]
    dynamic = {"+:(.*)*(.*)*up": {"bits": 8, "group_size": 64, "sym": False}, "down": {"group_size": 48}}
    assert_array_equal(floats(tmp_path, tensors, GPTQ | {"dynamic": dynamic}), layer.floats())
    with pytest.raises(gemmc.Error, match="allow a group_size of 48 or 64"):
        floats(tmp_path, tensors, GPTQ | {"dynamic": dynamic, "bits": 8})


def test_awq_takes_a_short_group_from_the_configuration(tmp_path, rng):
    layer = random_layer(rng, 8, 96, group_size=64)
    assert_array_equal(floats(tmp_path, awq_tensors("up.", layer), {"w_bit": 4, "q_group_size": 64}), layer.floats())


def test_awq_with_no_zero_point_is_centred_on_8(tmp_path, rng):
    layer, settings = random_layer(rng, 8, 64), AWQ | {"zero_point": False}
    with pytest.raises(gemmc.Error, match="zero_point is false"):
        floats(tmp_path, awq_tensors("up.", layer), settings)
    layer.zeros[:] = 8
    assert_array_equal(floats(tmp_path, awq_tensors("up.", layer), settings), layer.floats())


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("writer", [{}, {"autoround_version": "0.12.3"}, {"autoround_version": "0.13.0"}])
def test_a_zero_point_of_0_in_gptqs_first_version(writer, bits, tmp_path, rng):
    layer = random_layer(rng, 32, 64, bits)
    layer.zeros[[0, 1, 7, 11]] = 0
    # AutoRound's newer packer adds the shifted fields up, each -1 included.
    is_summed = writer.get("autoround_version") == "0.13.0"
    stored = layer._replace(zeros=layer.zeros - 1 if is_summed else (layer.zeros - 1) % 2**bits)
    tensors = gptq_tensors("up.", stored, version=2)
    assert_array_equal(floats(tmp_path, tensors, GPTQ | {"bits": bits} | writer), layer.floats())


@pytest.mark.parametrize("settings", [GPTQ, AWQ])
@pytest.mark.parametrize("name", ["up.lora_A.weight", "up.input_scale", "down.qzeros", "down.scales", "down.g_idx"])
def test_a_tensor_that_no_packed_layer_takes_is_refused(name, settings, tmp_path, rng):
    tensors = PACKERS[settings["quant_method"]]("up.", random_layer(rng, 8, 64)) | {name: np.ones((2, 8), np.float16)}
    with pytest.raises(gemmc.Error, match=name):
        floats(tmp_path, tensors, settings)


def test_awq_has_no_order_of_its_own(tmp_path, rng):
    tensors = awq_tensors("up.", layer := random_layer(rng, 8, 64))
    assert_array_equal(floats(tmp_path, tensors | {"up.g_idx": layer.groups}, AWQ), layer.floats())
    with pytest.raises(gemmc.Error, match="its g_idx reorders"):
        floats(tmp_path, tensors | {"up.g_idx": layer.groups[::-1]}, AWQ)


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8"}, {"quant_method": "gemmc", "weights": "int8"}])
def test_other_methods_tensors_come_as_they_are_stored(settings, tmp_path):
    tensors = {"up.weight": np.ones((2, 2), np.int8), "up.scales": np.ones((2, 1), np.float32)}
    assert gemmc.load_weights(write_folder(tmp_path, tensors, settings)).keys() == tensors.keys()


@pytest.mark.parametrize(
    ("file", "contents", "method"),
    [
        ("config.json", {"quantization_config": {"quant_method": "GPTQ"}}, "gptq"),
        ("config.json", {"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "fp8"),
        ("config.json", {"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("quantize_config.json", {"bits": 4}, "gptq"),
        ("quant_config.json", {"w_bit": 4}, "awq"),
    ],
)
def test_a_folders_method(file, contents, method, tmp_path):
    assert quantization_settings(tmp_path) == {}
    (tmp_path / file).write_text(json.dumps(contents))
    assert quantization_settings(tmp_path)["quant_method"] == method
