"""The default int4: which layers get more bits, and that it beats Q4_0 with a Q8_0 head in no more bytes."""

import copy
import pickle

import numpy as np
import pytest
from helpers import optional
from matrix import sampled

import gemmc
from gemmc.weights.precision import Precision
from gemmc.weights.rounding import quantize_with_error

torch, transformers, _ = optional("torch"), optional("transformers"), optional("gguf")
round_to_q4_0 = optional("benchmarks.int4").round_to_q4_0
mixed = optional("gemmc.torch.models.mixing").mixed
heads = optional("gemmc.torch.models.heads")
nn = torch.nn

DEFAULT = Precision.checked("int4", None, None)
TINY = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = TINY | {"intermediate_size": 64, "tie_word_embeddings": True}


def built(name, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**settings, bos_token_id=1, eos_token_id=2)).eval().requires_grad_(False)


def with_outliers(name="LlamaForCausalLM", **settings):
    """Two gains of its last norm are far above the rest, as GPT-2's are."""
    model = built(name, **(LLAMA if name.startswith("Llama") else TINY) | settings)
    (model.model.norm if name.startswith("Llama") else model.transformer.ln_f).weight[[3, 40]] = 30
    return model


def plan(model, scheme=DEFAULT, skip=()):
    kinds = nn.Linear, nn.Embedding, transformers.Conv1D
    layers = {name: each for name, each in model.named_modules() if isinstance(each, kinds) and name not in skip}
    schemes = mixed(model, dict.fromkeys(layers.values(), scheme), lambda key: torch.ones(model.config.hidden_size))
    return {name: int(schemes[layer].weights[3:]) for name, layer in layers.items()}


def held(model):
    return {name: each._description() for name, each in model.named_modules() if hasattr(each, "_description")}


def assert_same_weights(model, expected):
    assert held(model) == held(expected)
    for name in held(expected):
        assert torch.equal(*(each.get_submodule(name)._matrices()["weight"].floats() for each in (model, expected)))


@pytest.mark.parametrize(("k", "group_size"), [(96, 32), (80, 32), (160, None)])
def test_the_search_weighs_columns_by_their_importance(k, group_size, rng):
    w, importance = rng.standard_normal((200, k), np.float32), np.ones(k)
    importance[5 :: group_size or k], importance[6] = 1e4, 0
    plain, weighed = (quantize_with_error(w, 6, group_size, True, each) for each in (None, importance.tolist()))
    assert ((weighed[0].dequantize() - w) ** 2 @ importance).sum() < 0.2 * (
        (plain[0].dequantize() - w) ** 2 @ importance
    ).sum()
    assert weighed[1] == pytest.approx(np.linalg.norm(weighed[0].dequantize() - w) / np.linalg.norm(w), 1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("LlamaForCausalLM", {}),
        ("LlamaForCausalLM", {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}),
        ("Gemma3ForCausalLM", {}),
        ("Phi3ForCausalLM", {}),
    ],
)
def test_no_model_is_larger_than_in_q4_0_and_most_of_it_has_4_bits(name, settings):
    with torch.device("meta"):
        model = built(name, **settings)
    bits = plan(model, skip=["transformer.wpe"])
    sizes = {name: model.get_submodule(name).weight.numel() for name in bits}
    bulk = [name for name in bits if ".h." in name or ".layers." in name]
    assert all(bits[name] == 6 for name in bits.keys() - bulk)
    widened = sum(sizes[name] for name in bulk if bits[name] > 4)
    assert 0 < widened <= sum(sizes[name] for name in bulk) / 4
    assert (
        sum(bits[name] * sizes[name] for name in (*bulk, "lm_head"))
        <= 4 * sum(map(sizes.get, bulk)) + 8 * sizes["lm_head"]
    )


def test_values_come_first_and_only_a_head_in_6_bits_pays_for_them():
    model = built("LlamaForCausalLM", **LLAMA)
    wide = {name for name, bits in plan(model).items() if bits == 6}
    assert wide == {"model.embed_tokens", "lm_head", *(f"model.layers.{at}.self_attn.v_proj" for at in (0, 1))}
    assert {bits for name, bits in plan(model, skip=["lm_head"]).items() if "layers" in name} == {4}
    assert set(plan(model, Precision.checked("int4", None, 32)).values()) == {4}
    model.model.norm = nn.Identity()
    assert {name: bits for name, bits in plan(model).items() if bits != 4} == {"model.embed_tokens": 8, "lm_head": 8}


def test_importance_is_what_the_last_norm_gives():
    gemma, gpt2 = built("Gemma3ForCausalLM", **LLAMA), built("GPT2LMHeadModel", **TINY)
    gain = torch.linspace(-2, 2, 64)
    gemma.model.norm.weight[:], gpt2.transformer.ln_f.weight[:], gpt2.transformer.ln_f.bias[:] = gain, gain, 3
    for model, expected in (gemma, (1 + gain) ** 2), (gpt2, gain**2 + 9):
        np.testing.assert_allclose(heads.importance_for(heads.head_of(model), model, None), expected, 1e-4)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@sampled
def test_it_is_closer_than_q4_0_in_no_more_bytes(name):
    from gemmc.torch.models.summary import bytes_of

    original, tokens = with_outliers(name), torch.arange(128)[None]
    size = round_to_q4_0(theirs := copy.deepcopy(original))
    model, ours = gemmc.torch.optimize(copy.deepcopy(original), "int4"), copy.deepcopy(original)
    for name in held(model):
        ours.get_submodule(name).weight[:] = model.get_submodule(name).weight
    exact = original(tokens).logits.log_softmax(-1)
    divergences = [(exact.exp() * (exact - each(tokens).logits.log_softmax(-1))).sum() for each in (ours, theirs)]
    assert divergences[0] < divergences[1] and bytes_of(model) <= size


@pytest.mark.parametrize(("is_tied", "skip"), [(True, ()), (False, ()), (True, "embed_tokens")])
@sampled
def test_every_way_to_a_mixed_model_gives_the_same(is_tied, skip, tmp_path):
    (model := with_outliers(tie_word_embeddings=is_tied)).save_pretrained(tmp_path / "floats")
    gemmc.torch.optimize(model, "int4", skip=skip).save_pretrained(tmp_path / "mixed")
    assert held(model)["lm_head"] == "int6 in groups of 32"
    loaded = gemmc.torch.optimize(
        built("LlamaForCausalLM", **LLAMA | {"tie_word_embeddings": is_tied}), "int4", skip=skip
    )
    loaded.load_state_dict(model.state_dict())
    for other in (
        gemmc.torch.from_pretrained(tmp_path / "floats", weights="int4", skip=skip),
        gemmc.torch.from_pretrained(tmp_path / "mixed"),
        type(model).from_pretrained(tmp_path / "mixed"),
        pickle.loads(pickle.dumps(model)),
        *[loaded] * (not skip),  # beside a table of floats, a head is rounded anew for the norm that it was given
    ):
        assert_same_weights(other, model)
        assert (other.lm_head.weight is other.model.embed_tokens.weight) == is_tied


def test_a_second_call_keeps_the_mix():
    model = gemmc.torch.optimize(with_outliers(), "int4")
    before = held(model)
    assert held(gemmc.torch.optimize(model, "int4")) == before
    gemmc.torch.optimize(model.model.layers, "int4", "int8-block")
    assert held(model) == {
        name: each + ", int8-block activations" * ("layers" in name) for name, each in before.items()
    }
    with pytest.raises(gemmc.Error, match=r"rounded already \(int6 in groups of 32\)"):
        gemmc.torch.optimize(model, "int4", group_size=32)
    plain = gemmc.torch.optimize(with_outliers(), "int4", group_size=32)
    assert set(held(gemmc.torch.optimize(plain, "int4")).values()) == {"int4 in groups of 32"}
