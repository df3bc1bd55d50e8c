"""Converted experts and embedding tables, against the same model in floats with the same values."""

import copy
import json
import pickle

import pytest
from helpers import optional
from matrix import sampled
from test_torch_optimize import distance, inference  # noqa: F401  (a fixture)

import gemmc

torch, transformers = optional("torch"), optional("transformers")
nn = torch.nn

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 16}
SIZES |= {"intermediate_size": 32, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "layer_types": ["full_attention"]},
}
TOKENS = torch.tensor([[5, 95, 7, 30, 5, 61, 2]])


def built(kind, **settings):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings))
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.2)
    return model.eval()


def with_values_of(model, plain):
    """The plain model, given the weights as they were rounded."""
    for name, parameter in plain.named_parameters():
        parameter.data = model.get_parameter(name).detach().clone()
    return plain


@sampled
@pytest.mark.parametrize(("kind", "weights"), [("mixtral", None), ("qwen3_moe", "int4"), ("gpt_oss", "int8")])
def test_a_mixture_is_one_native_call(kind, weights):
    plain = built(kind, **MIXTURES[kind])
    model = gemmc.torch.optimize(copy.deepcopy(plain), weights)
    assert isinstance(model.model.layers[0].mlp.experts, gemmc.torch.Experts)
    assert distance(model(TOKENS).logits, with_values_of(model, plain)(TOKENS).logits) < 1e-5
    assert "The model is one native call." in gemmc.torch.report(model)


def test_experts_called_alone_follow_their_settings_and_refuse_a_bad_index():
    plain = built("gpt_oss", **MIXTURES["gpt_oss"]).model.layers[0].mlp.experts
    experts = gemmc.torch.optimize(copy.deepcopy(plain), "int8", "int8-block")
    x, choices, shares = torch.randn(5, 64), torch.randint(4, (5, 2)), torch.rand(5, 2)
    plain.limit = experts.limit = 0.5
    assert (
        distance(experts(x, choices, routing_weights=shares), with_values_of(experts, plain)(x, choices, shares)) < 0.03
    )
    with pytest.raises(gemmc.Error, match="outside"):
        experts(x, choices + 3, shares)
    assert torch.equal(pickle.loads(pickle.dumps(experts))(x, choices, shares), experts(x, choices, shares))


def test_a_files_experts_are_stacked_as_codes(tmp_path):
    """Each expert is a layer of its own in a file, here in GPTQ of 8 bits."""
    from safetensors.torch import load_file, save_file

    plain = built("mixtral", **MIXTURES["mixtral"])
    plain.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        w = gemmc.quantize_weight(tensors.pop(name), 8)
        prefix, n = name.removesuffix("weight"), w.shape[0]
        words = torch.from_numpy((w.codes.astype("i2") + 128).astype("u1")).view(torch.int32).T.contiguous()
        zeros = torch.full((1, n), 128, dtype=torch.uint8).view(torch.int32)
        tensors |= {
            prefix + "qweight": words,
            prefix + "qzeros": zeros,
            prefix + "scales": torch.tensor(w.scale.T.copy()),
        }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2", "bits": 8}))
    stack, expected = (
        gemmc.torch.from_pretrained(tmp_path).model.layers[0].mlp.experts,
        plain.model.layers[0].mlp.experts,
    )
    assert "int8" in repr(stack)
    for name in "gate_up_proj", "down_proj":
        rounded = gemmc.quantize_weight(getattr(expected, name), 8).dequantize()
        assert torch.equal(getattr(stack, name).detach(), torch.from_numpy(rounded))


@sampled
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_tied_head_and_its_table_share_one_copy_of_codes(kind, tmp_path):
    plain = built(kind, tie_word_embeddings=True, vocab_size=960)
    model = gemmc.torch.optimize(copy.deepcopy(plain), "int8")
    table, logits = model.get_input_embeddings(), model(TOKENS).logits
    assert isinstance(table, gemmc.torch.Embedding) and table.weight is model.lm_head.weight
    assert distance(logits, with_values_of(model, plain)(TOKENS).logits) < 1e-5
    assert "The model is one native call." in gemmc.torch.report(model)
    assert torch.equal(table(TOKENS), plain.get_input_embeddings()(TOKENS))
    assert len(table.weight.store.matrix.held()._matrix.packed) == 1
    model.save_pretrained(tmp_path)
    assert sum(each.shape[0] == 960 for each in gemmc.load_weights(tmp_path).values()) == 1
    for again in gemmc.torch.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model)):
        assert again.get_input_embeddings().weight is again.lm_head.weight and torch.equal(again(TOKENS).logits, logits)


@pytest.mark.parametrize(
    "options",
    [{"weights": "bf16"}, {"weights": "int8", "skip": "lm_head"}, {"weights": "int8", "skip": "embed_tokens"}],
)
def test_a_table_stays_in_floats_unless_all_that_hold_it_are_quantized(options):
    model = gemmc.torch.optimize(built("llama", tie_word_embeddings=True), **options)
    assert type(model.get_input_embeddings()) is nn.Embedding and type(model.lm_head.weight) is nn.Parameter


def test_only_the_table_of_tokens_is_quantized_in_a_transformers_model():
    model = gemmc.torch.optimize(built("gpt2"), "int8")
    assert isinstance(model.transformer.wte, gemmc.torch.Embedding) and type(model.transformer.wpe) is nn.Embedding


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@sampled
def test_a_table_alone(dtype):
    table = gemmc.torch.optimize(nn.Embedding(50, 64, padding_idx=0, dtype=dtype), "int4")
    for indices in torch.tensor([[0, 49]]), torch.tensor(3, dtype=torch.int32), torch.zeros(0, 2, dtype=torch.long):
        assert torch.equal(table(indices), nn.functional.embedding(indices, table.weight.detach().clone()))
    for outside in -1, 50:
        with pytest.raises(gemmc.Error, match="outside an axis of size 50"):
            table(torch.tensor([outside]))


def test_topk_ranks_ties_infinities_and_nan():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 5)

        def forward(self, x, scores):
            return self.linear(x), *(scores + 0 * self.linear.bias).topk(3)

    scores = torch.tensor([[1, 2, 2, 0, 2], [-torch.inf, 0, torch.inf, torch.nan, -1], [-torch.inf] * 5])
    model = gemmc.torch.optimize(Model())
    _, values, indices = model(torch.ones(1, 4), scores)
    assert "is one native call." in gemmc.torch.report(model)
    torch.testing.assert_close(values, scores.topk(3).values, equal_nan=True, rtol=0, atol=0)
    assert indices.tolist() == [[1, 2, 4], [3, 2, 1], [0, 1, 2]]
