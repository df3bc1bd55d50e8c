"""Folders that a converted model saved, through every loader, with gemmc and without."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import optional, run_python
from matrix import sampled
from test_pretrained import outputs, tiny
from test_torch_optimize import distance

import gemmc

torch, transformers = optional("torch"), optional("transformers")

SAMPLES = sorted(Path(__file__).parents[1].glob("stored/format*"))


def assert_reopens(model, folder):
    model.save_pretrained(folder, max_shard_size="50KB")
    for again in gemmc.torch.from_pretrained(folder), type(model).from_pretrained(folder):
        assert torch.equal(*(torch.from_numpy(outputs(each)) for each in (again, model))) and again.dtype == model.dtype
        assert repr(again) == repr(model) and sorted(again.state_dict()) == sorted(model.state_dict())
    return again


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("LlamaForCausalLM", {"tie_word_embeddings": True}, ("int4", "int8-block", None, "layers.0.mlp")),
        ("LlamaForCausalLM", {}, ("bf16", None, None, "input_layernorm")),
        ("GPT2LMHeadModel", {"n_inner": 64}, ("int8", None, None, "ln_1")),
        ("MixtralForCausalLM", {"num_local_experts": 2}, ("int8",)),
        ("NomicBertModel", {}, ("int8",)),  # whose queries, keys and values Transformers joins as it saves
    ],
)
@sampled
def test_a_folder_describes_itself(name, settings, options, tmp_path):
    model = gemmc.torch.optimize(tiny(name, **settings), *options)
    again = assert_reopens(model, tmp_path / "first")
    assert_reopens(again, tmp_path / "second")
    assert b"quantizer" not in pickle.dumps(again)


def test_a_model_of_which_only_parts_were_converted_or_whose_dtype_changed(tmp_path):
    model = tiny("T5ForConditionalGeneration", d_ff=64, d_kv=16, num_decoder_layers=1)
    gemmc.torch.optimize(model.encoder.block[0], "int8")
    gemmc.torch.optimize(model.decoder.block[0].layer[2], "fp8")
    assert_reopens(model, tmp_path / "parts")
    assert_reopens(model.bfloat16(), tmp_path / "bf16").float()


def test_another_head_other_options_and_a_configuration_that_is_used_again(tmp_path):
    model = gemmc.torch.optimize(tiny(), "int8", skip=["layers.0.mlp", "input_layernorm"])
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(outputs(transformers.AutoModel.from_pretrained(tmp_path)), outputs(model.model))
    assert "int8-block" in repr(gemmc.torch.from_pretrained(tmp_path, activations="int8-block").lm_head)
    type(model)(model.config).save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())

    weights = gemmc.load_weights(tmp_path)
    assert not any("weight_" in name for name in weights) and isinstance(weights["model.norm.weight"], np.ndarray)
    np.testing.assert_array_equal(weights["lm_head.weight"].dequantize(), model.lm_head.weight.detach())


def test_a_model_whose_initializers_read_a_weights_shape(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    model, x = (
        gemmc.torch.optimize(transformers.ResNetForImageClassification(config).eval(), "int8"),
        torch.ones(1, 3, 16, 16),
    )
    model.save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(x).logits, model(x).logits)
    with pytest.raises(gemmc.Error, match="open the model as it was saved"):
        type(model).from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)


def test_a_state_dict_that_is_given_is_what_is_saved(tmp_path):
    model, other = gemmc.torch.optimize(tiny(), "int8", skip="layers"), tiny()
    other.lm_head.weight.neg_()
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    np.testing.assert_array_equal(outputs(type(other).from_pretrained(tmp_path)), outputs(other))


def test_a_folder_that_lacks_a_part_is_refused(tmp_path):
    from safetensors.torch import load_file, save_file

    gemmc.torch.optimize(tiny(), "int8", skip="layers").save_pretrained(tmp_path)
    whole = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    for lost in "lm_head.weight_scale", "lm_head.weight_":
        save_file({name: each for name, each in whole.items() if lost not in name}, tmp_path / "model.safetensors")
        for load in gemmc.torch.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained:
            with pytest.raises(gemmc.Error, match=r"lm_head.weight"):
                load(tmp_path)


def test_transformers_raises_until_gemmc_is_imported(tmp_path):
    model = gemmc.torch.optimize(tiny(), "int8", skip="layers")
    model.save_pretrained(tmp_path)
    script = f"""
import torch
from transformers import AutoModelForCausalLM
try:
    AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
except RuntimeError:
    print("refused")
import gemmc
print(AutoModelForCausalLM.from_pretrained({str(tmp_path)!r}).lm_head.weight.sum().item())
"""
    assert run_python(script).split() == ["refused", str(model.lm_head.weight.sum().item())]


def test_gemmc_may_be_imported_first_and_imports_neither_library():
    script = """
import sys, gemmc
assert not {"torch", "transformers"} & sys.modules.keys()
from transformers import AutoModel, BertModel
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
print("gemmc" in AUTO_QUANTIZER_MAPPING)
"""
    assert run_python(script) == "True\n"


@pytest.mark.filterwarnings("ignore")
def test_a_sentence_transformer(tmp_path):
    library = optional("sentence_transformers")
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", "a", "b"])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "floats")
    tiny("BertModel").save_pretrained(tmp_path / "floats")
    model = library.SentenceTransformer(str(tmp_path / "floats"), device="cpu")
    model.append(library.sentence_transformer.modules.Dense(64, 8))
    gemmc.torch.optimize(model, "int8", skip="LayerNorm").save(str(tmp_path / "saved"), create_model_card=False)
    again = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    np.testing.assert_array_equal(again.encode(["a b", "b"]), model.encode(["a b", "b"]))
    assert "14 of 15 layers are converted" in gemmc.torch.report(again)


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_the_sample_folders_and_fused_models_open_whole(kind, folder):
    tokens, logits = torch.load(folder / "logits.pt").values()
    # Format 1 kept no options.
    options = {"llama": {"weights": "int8", "activations": "int8-block"}, "gpt2": {"weights": "int4"}}.get(kind, {})
    models = [gemmc.torch.from_pretrained(folder / kind, **options if folder.name == "format1" else {})]
    models += [torch.load(folder / f"fused_{kind}.pt", weights_only=False)] if kind != "mixtral" else []
    for model in models:
        with torch.no_grad():  # another CPU may round an activation the other way
            assert distance(model(tokens).logits, logits[kind]) < (5e-3 if kind == "llama" else 1e-5)
        assert kind == "mixtral" or "1 of 1 blocks are fused" in gemmc.torch.report(model)
    assert sum(isinstance(each, gemmc.QuantizedWeight) for each in gemmc.load_weights(folder / kind).values()) >= 4


def test_the_sample_with_a_tied_table_and_experts_opens_whole(pytestconfig):
    folder = pytestconfig.rootpath / "tests/stored/format2"
    pickled, tokens, logits = torch.load(folder / "mixture.pt", weights_only=False).values()
    for model in pickled, gemmc.torch.from_pretrained(folder / "mixture"):
        assert isinstance(model.model.layers[0].mlp.experts, gemmc.torch.Experts)
        assert isinstance(model.model.embed_tokens, gemmc.torch.Embedding)
        with torch.no_grad():
            assert distance(model(tokens).logits, logits) < 1e-5


def test_layers_that_transformers_joined_in_a_folder_of_format_1(tmp_path):
    """It joined their formats too."""
    from safetensors.numpy import save_file

    parts = {"format": np.tile([1, 8, 0, 4, 4], 3), "codes": np.full((6, 4), 3, np.int8), "scale": np.full((6, 1), 0.5)}
    save_file({f"qkv.weight_{part}": each for part, each in parts.items()}, tmp_path / "model.safetensors")
    assert gemmc.load_weights(tmp_path)["qkv.weight"].dequantize().tolist() == [[1.5] * 4] * 6
