"""compressed-tensors, fp8, MXFP4 and bitsandbytes. Each one's own library writes the tensors and gives the values."""

import json
from types import SimpleNamespace

import ml_dtypes
import pytest
from helpers import assert_close, installed_apart, optional
from model_files import gptq_tensors, random_layer, write_folder
from numpy.testing import assert_array_equal

import gemmc

torch, transformers = optional("torch"), optional("transformers")

GROUPS, FLOAT = {"num_bits": 4, "strategy": "group", "group_size": 32}, {"type": "float"}
MXFP4 = {"quant_method": "mxfp4"}
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def arrays(tensors, prefix="up."):
    def array(tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        octets = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return octets.view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)

    return {prefix + name: array(each) for name, each in tensors.items()}


def compressed(w, format="pack-quantized", activations=None, **weights):
    """Each writer returns a layer's tensors, the configuration, and the floats that its library makes of them."""
    library = optional("compressed_tensors.quantization")
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=activations)
    (n, k), args = w.shape, scheme.weights
    block = args.block_structure or {"tensor": (n, k), "channel": (1, k), "group": (1, args.group_size)}[args.strategy]
    padded = torch.nn.functional.pad(w, (0, -k % block[1], 0, -n % block[0]))
    tiles = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    ranges = (
        each.flatten() if args.strategy == "tensor" else each for each in (tiles.amin((1, 3)), tiles.amax((1, 3)))
    )
    scale, zero_point = optional("compressed_tensors.quantization.utils").calculate_qparams(*ranges, args)
    compressor = optional("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(format)
    state = {"weight": w, "weight_scale": scale.half().float(), "weight_zero_point": zero_point}
    tensors = compressor.compress(state, scheme)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, format=format).model_dump(mode="json")
    return (
        tensors,
        config | {"sparsity_config": {}, "transform_config": {}},
        compressor.decompress(tensors, scheme)["weight"],
    )


def block_fp8(w, scale_fmt="float"):
    library = optional("transformers.integrations.finegrained_fp8")
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 64), scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    codes, scales = library.Fp8Quantize(quantizer).convert({"weight": w}).values()
    floats = library.Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, config.to_dict(), floats


def nf4(w, quant_type="nf4", **options):
    library = installed_apart("bitsandbytes").functional
    codes, state = library.quantize_4bit(w, quant_type=quant_type, **options)
    tensors = {"weight": codes} | {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quant_type).to_dict()
    # The kernel for the CPU takes no block that runs on into the next row.
    state.shape = torch.Size([1, w.numel()])
    return tensors, config, library.dequantize_4bit(codes, state).reshape(w.shape)


def opened(folder, tensors, config, name="up.weight"):
    return gemmc.load_weights(write_folder(folder, arrays(tensors), config))[name]


@pytest.mark.parametrize(
    ("write", "options", "encoding"),
    [
        (compressed, GROUPS, "s4"),
        (compressed, GROUPS | {"symmetric": False}, "s4"),
        (compressed, GROUPS | {"num_bits": 3, "symmetric": False, "group_size": 64}, "s3"),
        (compressed, GROUPS | {"num_bits": 8, "symmetric": False}, "s8"),
        (compressed, {"num_bits": 8, "strategy": "channel"}, "s8"),
        (compressed, {"num_bits": 4, "strategy": "tensor", "symmetric": False}, "s4"),
        (compressed, {"format": "int-quantized", "strategy": "channel", "activations": BY_TOKEN}, "s8"),
        (compressed, {"format": "int-quantized", "strategy": "tensor", "symmetric": False}, "s8"),
        (compressed, {"format": "int-quantized", **GROUPS}, "s4"),
        (compressed, {"format": "float-quantized", "strategy": "tensor", **FLOAT}, "fp8"),
        (compressed, {"format": "float-quantized", "strategy": "channel", **FLOAT}, "fp8"),
        (compressed, {"format": "float-quantized", "strategy": "block", "block_structure": [64, 128], **FLOAT}, "fp8"),
        (block_fp8, {}, "fp8"),
        (block_fp8, {"scale_fmt": "ue8m0"}, "fp8"),
        (nf4, {}, "nf4"),
        (nf4, {"compress_statistics": True}, "nf4"),
        (nf4, {"quant_storage": torch.bfloat16}, "nf4"),
        (nf4, {"blocksize": 128}, "nf4"),
    ],
)
def test_values_are_the_librarys_in_the_files_bytes(write, options, encoding, tmp_path):
    tensors, config, floats = write(torch.randn(96 if write is not compressed else 99, 320) + 0.3, **options)
    file = gemmc.load_weights(write_folder(tmp_path, arrays(tensors), config))
    assert list(file) == ["up.weight"] and file._borrowed("up.weight")._codes.give_back
    weight = file["up.weight"]
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert_array_equal(weight.dequantize(), floats.numpy())
    assert weight.encoding == encoding and weight.nbytes <= 1.1 * sum(each.nbytes for each in tensors.values())


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_act_order(bits, tmp_path):
    """The library no longer writes g_idx. Its older files are a plain layer with the columns shuffled."""
    pack = optional("compressed_tensors.compressors.pack_quantized.helpers")
    tensors, config, floats = compressed(torch.randn(37, 128), **GROUPS | {"num_bits": bits, "symmetric": False})
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    with pytest.raises(gemmc.Error, match="its g_idx is missing"):
        opened(tmp_path, tensors, config)
    unordered = opened(tmp_path, tensors | {"weight_g_idx": torch.full((128,), -1)}, config)
    assert_array_equal(unordered.dequantize(), floats.numpy())
    order, codes = torch.randperm(128), pack.unpack_from_int32(tensors["weight_packed"], bits, floats.shape)
    tensors |= {"weight_packed": pack.pack_to_int32(codes[:, order], bits), "weight_g_idx": order.int() // 32}
    assert_array_equal(opened(tmp_path, tensors, config).dequantize(), floats[:, order].numpy())


def test_layers_choose_among_config_groups_by_their_shapes(tmp_path):
    schemes = {"a.": GROUPS, "b.": {"num_bits": 8, "strategy": "channel"}, "c.": GROUPS | {"group_size": 48}}
    written = {prefix: compressed(torch.randn(8, 96), **each) for prefix, each in schemes.items()}
    groups = {prefix: config["config_groups"]["group_0"] for prefix, (_, config, _) in written.items()}
    tensors = {name: each for prefix, (own, *_) in written.items() for name, each in arrays(own, prefix).items()}
    config = written["a."][1] | {"config_groups": groups, "format": "mixed-precision"}
    for name, weight in gemmc.load_weights(write_folder(tmp_path, tensors, config)).items():
        assert_array_equal(weight.dequantize(), written[name[:2]][2].numpy())
    groups["d."] = {"weights": GROUPS | {"group_size": 64}}
    with pytest.raises(gemmc.Error, match=r"c\.weight.*differ in num_bits or in their groups"):
        gemmc.load_weights(write_folder(tmp_path, tensors, config))


def test_stacks_of_fp8_and_short_last_blocks(tmp_path):
    tensors, config, floats = block_fp8(torch.randn(2, 64, 128))
    tensors["weight"] = tensors["weight"][:, :40, :72]
    assert_array_equal(opened(tmp_path, tensors, config).dequantize(), floats[:, :40, :72].numpy())


def test_fp8_with_one_scale_keeps_the_activations_calibration_beside_it(tmp_path):
    codes, scale = torch.randn(8, 32).to(torch.float8_e4m3fn), torch.tensor(0.3)
    tensors = arrays({"weight": codes, "weight_scale": scale, "input_scale": scale})
    file = gemmc.load_weights(write_folder(tmp_path, tensors, {"quant_method": "fp8", "activation_scheme": "static"}))
    assert_array_equal(file["up.weight"].dequantize(), (codes.float() * scale).numpy())
    assert file["up.input_scale"] == scale.numpy()


def mxfp4(_):
    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(250, (3, 10, 2)).byte()
    convert = optional("transformers.integrations.mxfp4").convert_moe_packed_tensors
    return {"weight_blocks": blocks, "weight_scales": scales}, MXFP4, convert(blocks, scales, dtype=torch.float32).mT


def test_mxfp4_gives_a_stack(tmp_path):
    tensors, config, floats = mxfp4(None)
    stack = opened(tmp_path, tensors | {"weight_bias": torch.ones(3, 10)}, config)
    assert_array_equal(stack.dequantize(), floats.numpy(), strict=True)
    assert stack.shape == (3, 10, 64) and stack.nbytes <= 1.1 * sum(each.nbytes for each in tensors.values())


def test_gptqs_codes_stay_in_the_file_until_they_are_packed(tmp_path, rng):
    file = gemmc.load_weights(
        write_folder(tmp_path, gptq_tensors("", random_layer(rng, 8, 64)), {"quant_method": "gptq"})
    )
    assert file._borrowed("weight")._codes.give_back and not file["weight"]._codes.give_back


def int4(w):
    return compressed(w, **GROUPS, symmetric=False)


def int4_in_bytes(w):
    return compressed(w, "int-quantized", **GROUPS)


def nested(w):
    return nf4(w, compress_statistics=True)


def state(**fields):
    text = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [32, 64]} | fields)
    return {"weight.quant_state.bitsandbytes__nf4": torch.tensor([*text.encode()], dtype=torch.uint8)}


def weights(**changed):
    return {"config_groups": {"group_0": {"weights": GROUPS | changed}}}


@pytest.mark.parametrize(
    ("write", "settings", "changed", "message"),
    [
        (int4, {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, {}, "transform_config"),
        (int4, {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        (int4, {"format": "nvfp4-pack-quantized"}, {}, "nvfp4-pack-quantized"),
        (int4, {"a_key_of_next_year": 1}, {}, "a_key_of_next_year"),
        (int4, {"config_groups": {"W4A16": ["Linear"]}}, {}, "W4A16"),
        (int4, weights(strategy="tensor_group"), {}, "tensor_group"),
        (int4, weights(type="float"), {}, "num_bits 4"),
        (int4, weights(num_bits=32), {}, "num_bits 32"),
        (int4, weights(num_bits="4"), {}, "num_bits '4'"),
        (int4, weights(dynamic=True), {}, "dynamic"),
        (int4, weights(group_size=0), {}, "size of a group"),
        (int4, weights(num_bits=8), {}, "no entry of config_groups"),
        (int4, {}, {"weight_shape": torch.tensor([32, 1 << 20])}, "no entry of config_groups"),
        (int4, {}, {"weight_zero_point": None}, "zero_point is missing"),
        (int4, {}, {"weight_zero_point": torch.zeros(3, 2).int()}, "zero_point has shape"),
        (int4, {}, {"weight_scale": None}, "scale is missing"),
        (int4, {}, {"weight_scale": torch.full((32, 2), torch.nan)}, "must be finite"),
        (int4, {}, {"weight_global_scale": torch.ones(1)}, "weight_global_scale"),
        (int4, {}, {"weight": torch.ones(32, 64)}, "plain weight too"),
        (int4, {}, {"weight_g_idx": torch.zeros(64).int()}, "group_index"),
        (int4_in_bytes, {}, {"weight": torch.ones(32, 64)}, "codes is float32"),
        (int4_in_bytes, {}, {"weight": torch.full((32, 64), 8).char()}, "4 bits do not hold"),
        (int4_in_bytes, {}, {"weight": torch.ones(32, 63).char()}, "multiple of 2"),
        (block_fp8, {"fmt": "e5m2"}, {}, "fmt"),
        (block_fp8, {"weight_block_size": [16, 16]}, {"weight_scale_inv": torch.ones(2, 2)}, "do not fit"),
        (block_fp8, {"weight_block_size": 128}, {}, "not two sizes"),
        (block_fp8, {}, {"weight": torch.full((32, 64), torch.nan).to(torch.float8_e4m3fn)}, "NaN"),
        (block_fp8, {}, {"weight": None}, "codes is missing"),
        (mxfp4, {}, {"weight_scales": torch.full((3, 10, 2), 255).byte()}, "NaN"),
        (mxfp4, {}, {"weight_scales": torch.ones(3, 10, 3).byte()}, "blocks has shape"),
        (lambda w: nf4(w, "fp4"), {}, {}, "FP4"),
        (nf4, {}, {"weight.quant_map": torch.linspace(-1, 1, 16)}, "quant_map is not NF4's"),
        (nf4, {}, state(shape=[64, 64]), "are not the codes"),
        (nf4, {}, state(blocksize=32), "absmax has shape"),
        (nf4, {}, state(gain=2), "gain"),
        (nested, {}, {"weight.nested_absmax": None}, "nested_absmax is missing"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(write, settings, changed, message, tmp_path):
    tensors, config, _ = write(torch.randn(32, 64))
    with pytest.raises(gemmc.Error, match=f"cannot be read: .*{message}"):
        opened(
            tmp_path, {name: each for name, each in (tensors | changed).items() if each is not None}, config | settings
        )


def static_int8(w):
    tensors, *rest = compressed(w, "int-quantized", {"num_bits": 8}, strategy="channel")
    return tensors | {"input_scale": torch.ones(1)}, *rest


@pytest.mark.parametrize(
    ("write", "scheme"),
    [(int4, "int4 in groups of 32"), (static_int8, "int8"), (block_fp8, "fp8"), (nested, "nf4")],
)
def test_from_pretrained_keeps_the_codes(write, scheme, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    settings = transformers.LlamaConfig(**sizes, num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    expected, tokens = transformers.LlamaForCausalLM(settings).eval().requires_grad_(False), torch.arange(6)[None]
    name = "model.layers.0.mlp.down_proj"
    layer = expected.get_submodule(name)
    tensors, config, layer.weight.data = write(20 * layer.weight.data)
    stored = arrays({key: each for key, each in expected.state_dict().items() if name not in key}, "")
    folder = write_folder(tmp_path, stored | arrays(tensors, f"{name}."), config, settings.to_dict())
    model = gemmc.torch.from_pretrained(folder, skip=["self_attn", "gate_proj", "up_proj", "lm_head"])
    assert_close(model(tokens).logits.numpy(), expected(tokens).logits.numpy())
    assert model.get_submodule(name)._description() == scheme
    model.save_pretrained(tmp_path / "saved")
    assert_array_equal(gemmc.load_weights(tmp_path / "saved")[f"{name}.weight"].dequantize(), layer.weight.numpy())
    assert ("activations is not applied" in gemmc.torch.report(model)) == (write in (static_int8, block_fp8))
