"""The transformer blocks that `gemmc.torch.optimize` fuses, against Transformers' own code in floats."""

import copy
import gc
import pickle
import weakref

import pytest
from helpers import optional
from matrix import sampled

import gemmc

torch, transformers = optional("torch"), optional("transformers")
nn = torch.nn

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": GATED,
    "mistral": GATED | {"sliding_window": 4},
    "qwen2": GATED,
    "qwen3": GATED,
    "gpt2": {"n_inner": 32, "scale_attn_by_inverse_layer_idx": True},
    "bert": {"intermediate_size": 32},
    "roberta": {"intermediate_size": 32},
    "xlm-roberta": {"intermediate_size": 32},
}
TOKENS = [[0, 0, 7, 3, 9, 20], [5, 4, 8, 2, 33, 6]]


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def fused_calls(monkeypatch):
    """A list that grows by one for each block that runs as graphs."""
    from gemmc.torch.blocks.stage import Stage

    calls, call = [], Stage.__call__

    def counted(stage, inputs, outputs, rows):
        calls.extend([rows] * (outputs[0].ndim == 3))
        call(stage, inputs, outputs, rows)

    monkeypatch.setattr(Stage, "__call__", counted)
    return calls


def pair(kind="llama", *options, dtype=torch.float32, skip=(), **settings):
    """A model with no zero biases or unit norms, and a converted copy."""
    ids = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES[kind] | settings, **ids)
    plain = (transformers.AutoModel if "bert" in kind else transformers.AutoModelForCausalLM).from_config(config).eval()
    for parameter in plain.parameters():
        parameter.normal_(0, 0.2 if parameter.ndim == 2 else 1)
    return plain, gemmc.torch.optimize(copy.deepcopy(plain).to(dtype), *options, skip=skip)


def distance(plain, model, **arguments):
    wanted, got = (each(torch.tensor(TOKENS), **arguments)[0] for each in (plain, model))
    assert got.shape == wanted.shape
    return float((got - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_family_runs_fused_and_gives_the_same_results(kind, fused_calls):
    (plain, model), tokens = pair(kind), torch.tensor(TOKENS)
    assert gemmc.torch.report(model).endswith("2 of 2 blocks are fused.")
    fused_calls.clear()
    assert distance(plain, model) < 1e-5 and distance(plain, model, attention_mask=tokens > 0) < 1e-5
    assert fused_calls == [12] * 4
    for prompts in () if "bert" in kind else (tokens, tokens[1:]):
        asked = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        fused_calls.clear()
        wanted, got = (each.generate(prompts, attention_mask=prompts > 0, **asked).logits for each in (plain, model))
        assert torch.allclose(torch.stack(got), torch.stack(wanted), atol=1e-4)
        assert fused_calls == [prompts.numel()] * 2 + [len(prompts)] * 4


@pytest.mark.parametrize(
    ("kind", "options", "dtype", "settings"),
    [
        ("llama", ("int8", "int8-block"), torch.float32, {"hidden_size": 40, "head_dim": 38, "num_key_value_heads": 1}),
        ("qwen3", ("int4",), torch.bfloat16, {}),
        ("bert", ("bf16",), torch.float16, {"hidden_act": "relu"}),
    ],
)
@sampled
def test_a_block_holds_its_layers_only_weights_and_gives_them_back(kind, options, dtype, settings, fused_calls):
    plain, model = pair(kind, *options, dtype=dtype, **settings)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, gemmc.torch.Linear)}
    for name, layer in layers.items():
        assert (layer._current()._layer is None) == (".layer" in f".{name}")
        alone = gemmc.torch.optimize(copy.deepcopy(plain.get_submodule(name)).to(dtype), *options[:1])
        assert all(torch.equal(tensor, layer.state_dict()[key]) for key, tensor in alone.state_dict().items())
        plain.get_submodule(name).weight.copy_(layer.weight)
    fused_calls.clear()
    assert distance(plain, model) < (5e-3 if dtype == torch.float16 else 4e-2) and len(fused_calls) == 2


def _scale_norm(block):
    block.input_layernorm.weight.data.mul_(2)


def _swap_norm(block):
    block.input_layernorm.weight.data = torch.full((32,), 3.0)


def _load(block):
    block.mlp.up_proj.load_state_dict({"weight": torch.eye(32)})


CHANGES = {
    _scale_norm: None,
    _swap_norm: None,
    _load: None,
    lambda block: block.mlp.up_proj.weight.data[3].fill_(2): None,
    lambda block: setattr(block.mlp.up_proj.weight, "data", torch.eye(32)): None,
    lambda block: torch.utils.swap_tensors(block.mlp.up_proj.weight, nn.Parameter(torch.eye(32))): "has a weight or",
    lambda block: delattr(up := block.mlp.up_proj, "bias") or setattr(up, "bias", torch.ones(32)): "weight or bias",
    lambda block: setattr(block.self_attn, "scaling", 2.0): None,
    lambda block: setattr(block.input_layernorm, "variance_epsilon", 1.0): None,
    lambda block: block.register_forward_hook(lambda _, __, y: 2 * y): None,
    lambda block: block.mlp.register_forward_hook(lambda _, __, y: 2 * y): "its mlp has a hook",
    lambda block: block.mlp.up_proj.register_forward_pre_hook(lambda _, x: -x[0]): "its mlp.up_proj has a hook",
    lambda block: setattr(block.mlp.act_fn, "forward", torch.cos): "its mlp.act_fn has had its forward replaced",
    lambda block: setattr(block.mlp, "act_fn", nn.Tanh()): "its mlp.act_fn is not the usual one",
    lambda block: setattr(block.mlp.up_proj, "weight", nn.Parameter(torch.eye(32))): "up_proj has a weight or bias",
    lambda block: setattr(block.input_layernorm, "weight", nn.Parameter(torch.ones(1))): "shape [32]",
    lambda block: setattr(block.mlp.act_fn, "__class__", nn.Tanh): "its mlp.act_fn is not the usual one",
    lambda block: block.train(): "is in training mode",
}


@pytest.mark.parametrize(("change", "reason"), CHANGES.items(), ids=range(len(CHANGES)))
def test_a_change_inside_a_block_is_never_missed(change, reason, fused_calls):
    plain, model = pair()
    assert distance(plain, model) < 1e-5
    for each in plain, model:
        change(each.model.layers[0])
    fused_calls.clear()
    assert distance(plain, model) < 1e-5 and fused_calls.count(12) == (1 if reason else 2)
    assert (reason or "2 of 2 blocks are fused") in gemmc.torch.report(model).splitlines()[-1]


def test_a_block_follows_a_view_that_is_held_and_then_stops_looking_at_its_weights(fused_calls, monkeypatch):
    from gemmc.torch.blocks.watch import Watch

    plain, model = pair()
    held = [each.model.layers[0].mlp.up_proj.weight[:9] for each in (plain, model)]
    for _ in range(4):
        assert distance(plain, model) < 1e-5
        torch._foreach_mul_(held, -1.5)
    held.clear()
    assert max(distance(plain, model) for _ in range(3)) < 1e-5
    looks, look = [], Watch._packed_now
    monkeypatch.setattr(Watch, "_packed_now", lambda watch: looks.append(watch) or look(watch))
    fused_calls.clear()
    assert distance(plain, model) < 1e-5 and fused_calls == [12, 12] and not looks


def test_calls_that_the_graphs_do_not_serve_go_through_the_layers(fused_calls):
    plain, model = pair()
    fused_calls.clear()
    with torch.enable_grad(), pytest.raises(gemmc.Error, match="has no gradients"):
        model(torch.tensor(TOKENS)).logits.sum().backward()
    with torch.autocast("cpu"):
        assert distance(plain, model) < 5e-2
    static = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    assert torch.equal(*(each.generate(torch.tensor(TOKENS[1:]), **static) for each in (plain, model)))
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert distance(plain, model) < 1e-5
    model.set_attn_implementation("eager")
    assert len(model(torch.tensor(TOKENS), output_attentions=True).attentions) == 2
    assert "its attention is eager" in gemmc.torch.report(model) and not fused_calls

    model.set_attn_implementation("sdpa")
    assert len(model(torch.tensor(TOKENS), output_hidden_states=True).hidden_states) == 3
    assert distance(plain, model, is_causal=False) < 1e-5 and len(fused_calls) == 4
    for tokens, count, message in (3, 2, "must match the size"), (2, 3, "too many values"):
        with pytest.raises((RuntimeError, ValueError), match=message):
            model.model.layers[0](torch.ones(1, 2, 32), position_embeddings=(torch.ones(1, tokens, 8),) * count)


def test_a_fused_model_is_copied_saved_compiled_and_freed(fused_calls):
    plain, model = pair()
    saved = pickle.dumps(model)
    assert b"_new_block" in saved and b"gemmc.torch.blocks" not in saved
    for twin in copy.deepcopy(model), pickle.loads(saved):
        fused_calls.clear()
        assert distance(plain, twin) < 1e-5 and len(fused_calls) == 2
        twin.load_state_dict({name: 2 * each for name, each in twin.state_dict().items()})
        assert distance(plain, twin) > 0.1 and distance(plain, model) < 1e-5
    assert isinstance(twin.model.layers[0], type(plain.model.layers[0]))

    gc.disable()
    try:
        block, twin = weakref.ref(twin.model.layers[0].mlp.up_proj._current()), None
        assert block() is None
    finally:
        gc.enable()
    assert distance(plain, torch.compile(model, backend="eager", fullgraph=True)) < 1e-5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"skip": "layers.0.input_layernorm"}, "1 of 2 blocks are fused.\nmodel.layers.0 is not fused: skipped by"),
        ({"hidden_act": "mish"}, "model.layers.1 is not fused: its activation is 'mish'"),
    ],
)
def test_the_report_says_why_a_block_is_not_fused(options, reason):
    plain, model = pair(**options)
    assert reason in gemmc.torch.report(model) and distance(plain, model) < 1e-5


def test_a_block_whose_code_has_changed_is_left_to_that_code(monkeypatch):
    theirs = transformers.models.llama.modeling_llama
    for owner, name, patch in (theirs, "rotate_half", torch.cos), (theirs.LlamaMLP, "forward", lambda _, x: x):
        plain, earlier = pair()
        with monkeypatch.context() as patches, pytest.warns(UserWarning, match="it computes something else"):
            patches.setattr(owner, name, patch)
            for model in earlier, gemmc.torch.optimize(copy.deepcopy(plain)):
                assert distance(plain, model) < 1e-5 and "0 of 2 blocks are fused" in gemmc.torch.report(model)
        assert gemmc.torch.report(earlier).endswith("2 of 2 blocks are fused.")


def test_what_else_people_replace_is_used(monkeypatch):
    plain, model = pair("bert", chunk_size_feed_forward=2)
    for each in plain, model:
        each.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.relu
    assert distance(plain, model) < 1e-5 and "1 of 2 blocks are fused" in gemmc.torch.report(model)

    plain, model = pair()
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", lambda _, q, *__, **___: (q.mT, None))
    assert torch.allclose(*(each(torch.tensor([[3]])).logits for each in (plain, model)), atol=1e-4)
    monkeypatch.undo()
    plain.model.layers[0].forward = plain.model.layers[0].forward
    for each, skip, reason in (plain, (), "its forward has been replaced"), (model, "0.mlp", "skipped by"):
        assert f"layers.0 is not fused: {reason}" in gemmc.torch.report(gemmc.torch.optimize(each, skip=skip))
    assert distance(plain, model) < 1e-5


def test_weights_are_packed_again_only_when_they_change_and_the_old_ones_go_at_once():
    plain, model = pair()
    held, twin = weakref.ref(model.model.layers[0].mlp.up_proj._current().matrix.place[0]), copy.deepcopy(model)
    _swap_norm(twin.model.layers[0])
    assert distance(plain, twin) > 1e-2 and twin.model.layers[0].mlp.up_proj._current().matrix.place[0] is held()
    del twin
    model.load_state_dict(plain.state_dict())
    assert distance(plain, model) < 1e-5 and held() is not None
    for parameter in plain.parameters():
        parameter.neg_()
    model.load_state_dict(plain.state_dict())
    assert held() is None and distance(plain, model) < 1e-5


def test_the_cache_grows_in_place_and_its_copies_go_their_own_ways(monkeypatch):
    monkeypatch.setattr("gemmc.torch.blocks.caches._LEAST_ROOM", 2)
    tokens, results = torch.tensor(TOKENS), []
    for model in pair():
        with torch.inference_mode():
            cache = transformers.DynamicCache(config=model.config)
            logits = [model(each, cache=cache).logits for each in (tokens, tokens[:, :1])]
        branch, held = copy.copy(cache), cache.layers[0].keys
        branch.layers, before = list(map(copy.copy, cache.layers)), held.clone()
        for each, column in (cache, 2), (branch, 3):
            logits.append(model(tokens[:, column, None], cache=each).logits)
        is_in_place = cache.layers[0].keys.data_ptr() == held.data_ptr()
        cache.crop(-2)
        cache.reorder_cache(torch.tensor([1, 0]))
        for each in cache, branch, copy.deepcopy(branch):
            logits += [model(part, cache=each).logits for part in (*tokens.split(1, 1), tokens)]
        assert torch.equal(held, before)
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            model(tokens[:1, :1], cache=cache)
        results.append(torch.cat(logits, 1))
        memory = weakref.ref(branch.layers[0].keys.untyped_storage())
        branch.reset()
        assert memory() is None
    assert is_in_place and torch.allclose(*results, atol=1e-4)
