"""`gemmc.torch.from_pretrained`, against Transformers on the dequantized weights."""

import io
import pickle
import re
import runpy
import string
import weakref
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, optional
from matrix import sampled
from model_files import awq_tensors, gptq_tensors, random_layer, write_folder

import gemmc

torch, transformers, gguf = optional("torch"), optional("transformers"), optional("gguf")
write_gguf = optional("benchmarks.gguf_export").write_gguf

TOKENS = torch.arange(3, 15).reshape(2, 6)
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 8192


def tiny(name="LlamaForCausalLM", **settings):
    """Nearly all its layers are 64 x 64, so that they share kernels."""
    kind = getattr(transformers, name)
    if name.endswith("ForCausalLM"):
        settings = {"num_key_value_heads": 4, "head_dim": 16, "max_position_embeddings": 16384} | settings
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES, **settings, bos_token_id=1, eos_token_id=2, architectures=[name])).eval()
    for parameter in model.requires_grad_(False).parameters():  # so that biases, norms and attention all matter
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def outputs(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **more)[0].float().numpy()


def assert_same(model, expected):
    assert type(model) is type(expected) and not model.training
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert_close(outputs(model), outputs(expected))
    apart = [line for line in gemmc.torch.report(model).splitlines() if "is not fused" in line]
    assert all(re.search("skipped by|the model that was saved|T5Block", line) for line in apart)


def converted(model):
    return {name: each._description() for name, each in model.named_modules() if isinstance(each, gemmc.torch.Linear)}


def write_model(folder, model, change=dict, quantization=None, **settings):
    tensors = change({name: tensor.numpy() for name, tensor in model.state_dict().items()})
    return write_folder(folder, tensors, quantization, model.config.to_dict() | settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}),
        ("GPT2LMHeadModel", {"n_inner": 64}),
        ("BertForMaskedLM", {}),
        ("T5ForConditionalGeneration", {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 1}),
    ],
)
@sampled
def test_floats_in_shards(name, settings, tmp_path):
    expected = tiny(name, **settings)
    expected.save_pretrained(tmp_path, max_shard_size="100KB")
    model = gemmc.torch.from_pretrained(tmp_path)
    assert_same(model, expected)
    assert "left alone" not in gemmc.torch.report(model)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_prefixes_and_older_names(tmp_path):
    def older(tensors):
        return {"bert." + name.replace("LayerNorm.weight", "LayerNorm.gamma"): each for name, each in tensors.items()}

    def bare(tensors):
        return {name.removeprefix("transformer."): each for name, each in tensors.items() if name != "lm_head.weight"}

    for expected, change in (tiny("BertModel"), older), (tiny("GPT2LMHeadModel", n_inner=64), bare):
        assert_same(gemmc.torch.from_pretrained(write_model(tmp_path, expected, change)), expected)


def test_a_head_of_its_own_is_not_tied_whatever_the_configuration_says(tmp_path):
    expected = tiny()
    assert_same(gemmc.torch.from_pretrained(write_model(tmp_path, expected, tie_word_embeddings=True)), expected)


def test_the_options_are_those_of_optimize(tmp_path):
    options = {"weights": "int4", "activations": "int8-block", "skip": "layers.0.mlp"}
    folder = write_model(tmp_path, expected := tiny(tie_word_embeddings=True))
    model = gemmc.torch.from_pretrained(folder, **options)
    gemmc.torch.optimize(expected, **options)
    assert gemmc.torch.report(model) == gemmc.torch.report(expected)
    np.testing.assert_array_equal(outputs(model), outputs(expected))

    model.save_pretrained(tmp_path / "saved")
    np.testing.assert_array_equal(outputs(gemmc.torch.from_pretrained(tmp_path / "saved", **options)), outputs(model))


def test_dtype_and_the_generation_configuration(tmp_path):
    folder = write_model(tmp_path, expected := tiny())
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "pad_token_id": 0}', "utf-8-sig")
    model = gemmc.torch.from_pretrained(folder, dtype=torch.bfloat16)
    with torch.no_grad():
        assert model.dtype == model(TOKENS).logits.dtype == torch.bfloat16
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert_close(outputs(model), outputs(expected), 0.05)
    assert model.generate(TOKENS).shape == (2, 9)


def test_each_layers_floats_are_gone_before_the_next_are_read(tmp_path, monkeypatch):
    from gemmc.torch.matrix import WeightMatrix

    seen, rounded = [], WeightMatrix.rounded

    def watched(floats, *rest):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(floats.untyped_storage()))
        return rounded(floats, *rest)

    monkeypatch.setattr(WeightMatrix, "rounded", watched)
    assert len(converted(gemmc.torch.from_pretrained(write_model(tmp_path, tiny())))) == len(seen) == 15


@pytest.mark.parametrize(
    ("name", "method"), [("LlamaForCausalLM", "gptq"), ("LlamaForCausalLM", "awq"), ("GPT2LMHeadModel", "gptq")]
)
@sampled
def test_gptq_and_awq(name, method, tmp_path, rng):
    expected, packed, replaced = tiny(name, n_inner=64), {}, set()
    for layer_name, module in expected.named_modules():
        if layer_name.endswith(("_proj", "c_fc")):
            floats = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
            layer = random_layer(rng, *floats.shape)
            layer = layer._replace(groups=rng.permutation(layer.groups)) if method == "gptq" else layer
            floats.copy_(torch.from_numpy(layer.floats()))
            packed |= (gptq_tensors if method == "gptq" else awq_tensors)(f"{layer_name}.", layer)
            replaced.add(f"{layer_name}.weight")

    def quantized(tensors):
        return {name: each for name, each in tensors.items() if name not in replaced} | packed

    model = gemmc.torch.from_pretrained(
        write_model(tmp_path, expected, quantized, {"quant_method": method}), skip="1.mlp"
    )
    assert_same(model, expected)
    assert set(converted(model).values()) == {"f32", "int4 in groups of 32"}
    assert not any(".1.mlp." in name for name in converted(model))
    model.save_pretrained(tmp_path / "saved")
    assert_same(gemmc.torch.from_pretrained(tmp_path / "saved"), expected)


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("LlamaForCausalLM", "Q4_0", {"tie_word_embeddings": True, "rope_parameters": LLAMA_3}),
        ("LlamaForCausalLM", "Q4_1", {"attention_bias": True, "mlp_bias": True}),
        (
            "LlamaForCausalLM",
            "F16",
            {"num_key_value_heads": 2, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
        ),
        (
            "Qwen2ForCausalLM",
            "Q4_0",
            {
                "rope_parameters": {
                    "rope_type": "yarn",
                    "rope_theta": 1e6,
                    "factor": 4.0,
                    "original_max_position_embeddings": 4096,
                }
            },
        ),
        ("Qwen3ForCausalLM", "F16", {"head_dim": 8, "num_key_value_heads": 4}),
    ],
)
@sampled
def test_gguf(name, kind, settings, tmp_path):
    expected, stored = tiny(name, **settings), gguf.GGMLQuantizationType[kind]
    write_gguf(expected, tmp_path / "a.gguf", kind)
    for matrix in (each for each in expected.parameters() if each.ndim == 2):
        matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), stored), stored)))
    apart = () if name == "Qwen2ForCausalLM" else "input_layernorm"  # since each fused block takes seconds to compile
    model = gemmc.torch.from_pretrained(tmp_path, gguf_file="a.gguf", skip=apart)
    assert_same(model, expected)
    assert set(converted(model).values()) == {"f32" if kind == "F16" else f"int{kind[1]} in groups of 32"}
    assert model.config.rope_parameters == expected.config.rope_parameters
    assert model.generation_config.eos_token_id == 2
    if settings.get("tie_word_embeddings"):  # the head has the file's codes, which rounding would not find again
        model.save_pretrained(tmp_path / "saved")
        for again in gemmc.torch.from_pretrained(tmp_path / "saved"), pickle.loads(pickle.dumps(model)):
            np.testing.assert_array_equal(outputs(again), outputs(model))
            assert again.lm_head.weight is again.model.embed_tokens.weight


def test_a_files_codes_can_take_quantized_activations(tmp_path):
    write_gguf(tiny(), path := tmp_path / "a.gguf", "Q4_0")
    model = gemmc.torch.from_pretrained(path, weights="int8", activations="int8-block")
    assert set(converted(model).values()) == {"int4 in groups of 32, int8-block activations"}
    assert_close(outputs(model), outputs(gemmc.torch.from_pretrained(path)), 0.05)


def test_gguf_of_another_architecture_is_refused(tmp_path):
    write_gguf(tiny(), path := tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes().replace(b"llama", b"mamba"))
    with pytest.raises(gemmc.Error, match="its architecture is 'mamba'"):
        gemmc.torch.from_pretrained(path)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"num_hidden_layers": 3}, {}, "lacks model.layers.2.self_attn.q_proj.weight, .* and 6 more"),
        ({"vocab_size": 65}, {}, "embed_tokens.weight has shape .* but the configuration makes it"),
        ({"hidden_size": "wide"}, {}, "does not describe a model that can be built"),
        ({"architectures": ["Theirs"], "auto_map": {"AutoModel": "code.Theirs"}}, {}, "no other code is run"),
        ({"architectures": ["pipeline"]}, {}, "must name a class in Transformers"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantized by 'fp8'"),
        ({}, {"activations": "int8"}, "needs weights="),
        ({}, {"dtype": torch.int8}, "dtype must be"),
        ({}, {"model_class": "AutoModel"}, "model_class must be a class"),
        ({}, {"trust_remote_code": True}, "runs no code"),
        ({}, {"device_map": "meta"}, "only on the CPU"),
        ({}, {"wieghts": "int8"}, "wieghts"),
        ({"intermediate_size": 65}, {}, "gate_proj.weight has shape .* but the configuration makes it"),
        ({"quantization_config": {"quant_method": "gemmc", "format": 99}}, {}, "upgrade gemmc"),
        ({"quantization_config": {"quant_method": "gemmc", "format": 2, "gain": 2}}, {}, "unknown key 'gain'"),
        ({}, {"gguf_file": "a.gguf"}, "has no file 'a.gguf'"),
    ],
)
def test_refusals(settings, options, message, tmp_path):
    with pytest.raises(gemmc.Error, match=message):
        gemmc.torch.from_pretrained(write_model(tmp_path, tiny(), **settings), **options)


@pytest.mark.parametrize(
    "name", ["model.layers.2.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.bias", "model.gain", "other.weight"]
)
def test_a_tensor_that_is_left_over_is_refused(name, tmp_path):
    folder = write_model(tmp_path, expected := tiny(), lambda tensors: tensors | {name: np.ones(64, np.float32)})
    with pytest.raises(gemmc.Error, match=f"has no place for {name}"):
        gemmc.torch.from_pretrained(folder)
    harmless = {"model.layers.0.mlp.up_proj.bias": np.zeros(64), "model.layers.0.rotary_emb.inv_freq": np.ones(8)}
    assert_same(gemmc.torch.from_pretrained(write_model(tmp_path, expected, lambda each: each | harmless)), expected)


def test_the_class_can_be_chosen_and_a_missing_head_is_never_random(tmp_path):
    (whole := tiny("BertForMaskedLM")).save_pretrained(tmp_path / "whole")
    with pytest.warns(UserWarning, match=r"BertModel has no use for cls.predictions"):
        model = gemmc.torch.from_pretrained(tmp_path / "whole", model_class=transformers.AutoModel)
    assert_same(model, whole.bert)
    assert model.pooler is None
    folder = write_model(tmp_path, whole.bert, architectures=["BertForMaskedLM"])
    with pytest.warns(UserWarning, match=r"lacks cls.predictions.*opened as BertModel"):
        assert_same(gemmc.torch.from_pretrained(folder), whole.bert)
    with pytest.raises(gemmc.Error, match=r"lacks cls.predictions.*model_class"):
        gemmc.torch.from_pretrained(folder, model_class=transformers.BertForMaskedLM)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MarianMTModel", {"decoder_layers": 1, "pad_token_id": 0, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}),
        ("MixtralForCausalLM", {"num_local_experts": 2, "num_key_value_heads": 4}),
        ("RwkvForCausalLM", {"rescale_every": 1}),
        ("FalconForCausalLM", {"ffn_hidden_size": 64}),
    ],
    ids=["tables that are not saved", "joined experts", "weights that it rescales", "a subclass of Linear"],
)
@sampled
def test_what_transformers_opens(name, settings, tmp_path):
    kind = getattr(transformers, name)
    kind(kind.config_class(**SIZES, **settings)).save_pretrained(tmp_path)
    model = gemmc.torch.from_pretrained(tmp_path)
    assert_close(outputs(model), outputs(kind.from_pretrained(tmp_path)))
    assert converted(model) and "left alone" not in gemmc.torch.report(model)


def test_the_options_of_transformers(tmp_path, capfd):
    expected = tiny().bfloat16()
    expected.save_pretrained(tmp_path / "inner")
    capfd.readouterr()
    options = {"token": False, "cache_dir": tmp_path, "local_files_only": True, "attn_implementation": "eager"}
    model = gemmc.torch.from_pretrained(tmp_path, subfolder="inner", dtype="auto", rms_norm_eps=0.5, **options)
    assert (model.dtype, model.config._attn_implementation, model.model.norm.variance_epsilon) == (
        (torch.bfloat16, "eager", 0.5)
    )
    assert capfd.readouterr().err == ""  # no progress bar


def test_a_variant_and_pytorchs_own_format(tmp_path):
    (expected := tiny()).save_pretrained(tmp_path, variant="other")
    assert_same(gemmc.torch.from_pretrained(tmp_path, variant="other"), expected)
    (tmp_path / "model.other.safetensors").unlink()
    with pytest.raises(gemmc.Error, match=r"no file named model.safetensors"):
        gemmc.torch.from_pretrained(tmp_path)
    torch.save(expected.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same(gemmc.torch.from_pretrained(tmp_path), expected)


def test_awq_divides_an_activation_by_its_scales(tmp_path, rng):
    expected, mlp, layer = tiny("GPT2LMHeadModel", n_inner=64), "transformer.h.0.mlp.", random_layer(rng, 64, 64)
    scales = 2 ** rng.integers(-2, 3, 64).astype(np.float32)
    expected.get_parameter(mlp + "c_proj.weight").copy_(torch.from_numpy(layer.floats() / scales).T)

    def quantized(tensors):
        del tensors[mlp + "c_proj.weight"]
        return tensors | awq_tensors(mlp + "c_proj.", layer) | {mlp + "act.scales": scales}

    model = gemmc.torch.from_pretrained(write_model(tmp_path, expected, quantized, {"quant_method": "awq"}))
    model.save_pretrained(tmp_path / "saved")
    for each in model, pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path / "saved"):
        assert_close(outputs(each), outputs(expected))


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_configuration_cannot_choose_the_attention_kernel(key, tmp_path):
    folder = write_model(tmp_path, tiny(), **{key: "eager"})
    assert gemmc.torch.from_pretrained(folder).config._attn_implementation == "sdpa"


def run_example(name, model, folder, arguments, monkeypatch):
    """On a model whose tokens are letters."""
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *string.ascii_lowercase]
    tokens += [f"##{letter}" for letter in string.ascii_lowercase]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_input_names=["input_ids", "attention_mask"])
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    monkeypatch.setattr("sys.argv", [name, *arguments, str(folder)])
    runpy.run_path(Path(__file__).parents[2] / "examples" / name, run_name="__main__")


def test_the_chat_example_answers_each_question(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("hello\nand then\n"))
    run_example("chat.py", tiny(), tmp_path, ["--max-tokens", "8"], monkeypatch)
    assert len(re.findall(r"first token in \d+ ms, then \d+ tokens a second", capsys.readouterr().out)) == 2


def test_the_embeddings_example_ranks_the_query_itself_first(tmp_path, monkeypatch, capsys):
    query = "Let the dough rise overnight in a cool place."
    run_example("embeddings.py", tiny("BertModel"), tmp_path, [query, "--model"], monkeypatch)
    _, best, *_, closeness = capsys.readouterr().out.splitlines()
    assert best.split(maxsplit=1) == ["1.00", query] and float(closeness.split()[-1].rstrip(".")) > 0.999
