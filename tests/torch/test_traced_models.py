"""Transformers' models, fused by tracing, against their own code in floats."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
from helpers import optional, run_python
from matrix import sampled
from test_torch_backend import compiled, ops_run_by
from test_torch_optimize import distance, inference  # noqa: F401  (a fixture)

import gemmc
from gemmc.runtime import chains

torch, transformers = optional("torch"), optional("transformers")

TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 32}
TEXT |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
GATED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
BOTH_WAYS = {"vocab_size": 64, "d_model": 32, "decoder_start_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
FAMILIES = {
    "llama": GATED,
    "qwen3": GATED,
    "gemma3_text": GATED | {"sliding_window": 4, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
    "phi3": GATED,
    "gpt2": TEXT | {"n_inner": 32},
    "bert": TEXT,
    "mpnet": TEXT | {"pad_token_id": 1},
    "modernbert": TEXT | {"local_attention": 4},
    "t5": BOTH_WAYS | {"d_ff": 32, "d_kv": 8, "num_heads": 4, "num_layers": 1},
    "whisper": BOTH_WAYS
    | {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 32))
    }
    | {
        "num_mel_bins": 8,
        "max_source_positions": 10,
        "suppress_tokens": None,
        "begin_suppress_tokens": None,
        "bos_token_id": 1,
    },
    "vit": TEXT | {"image_size": 16, "patch_size": 8},
}
HEADS = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}
HEADS |= dict.fromkeys(["llama", "qwen3", "gemma3_text", "phi3", "gpt2"], "AutoModelForCausalLM")
TOKENS = [[0, 0, 7, 3, 9, 20], [5, 4, 8, 2, 33, 6]]
ARITHMETIC = {"mm", "addmm", "bmm", "linear", "matmul", "convolution", "mul", "add", "mean", "rsqrt", "tanh", "cat"}
ARITHMETIC |= {"scaled_dot_product_attention", "_softmax", "native_layer_norm", "gelu", "silu", "relu", "embedding"}


@pytest.fixture
def graphs(monkeypatch):
    """Those that are built for traces."""
    from gemmc.torch.programs import pieces

    made, original = [], pieces.compile_for_torch
    monkeypatch.setattr(pieces, "compile_for_torch", lambda graph: made.append(graph._outline()) or original(graph))
    return made


def pair(kind="llama", *options, dtype=torch.float32, skip=(), **settings):
    """A model with no zero biases or unit norms, and a converted copy."""
    config = transformers.AutoConfig.for_model(kind, **FAMILIES.get(kind, GATED) | settings)
    plain = getattr(transformers, HEADS.get(kind, "AutoModel")).from_config(config).eval()
    for parameter in plain.parameters():
        parameter.normal_(0, 0.2 if parameter.ndim > 1 else 1)
    return plain, gemmc.torch.optimize(copy.deepcopy(plain).to(dtype), *options, skip=skip)


def inputs_for(kind, tokens):
    tokens = torch.as_tensor(tokens)
    if kind == "vit":
        return {"pixel_values": torch.randn(len(tokens), 3, 16, 16)}
    text = (
        {"input_features": torch.randn(len(tokens), 8, 20)}
        if kind == "whisper"
        else {"input_ids": tokens, "attention_mask": tokens > 0}
    )
    return text | ({"decoder_input_ids": tokens[:, 1:]} if kind in ("t5", "whisper") else {})


def differ(plain, model, **arguments):
    return distance(*(each(torch.tensor(TOKENS), **arguments)[0].float() for each in (model, plain)))


def fusion_of(model):
    return gemmc.torch.report(model).partition("from the floats.\n")[2]


def assert_same_tokens(plain, model, *prompt, **asked):
    asked = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True} | asked
    wanted, got = (torch.manual_seed(0) and each.generate(*prompt, **asked) for each in (plain, model))
    assert torch.equal(got.sequences, wanted.sequences)
    assert distance(torch.stack(got.logits), torch.stack(wanted.logits)) < 1e-5
    assert fusion_of(model).startswith("The model is one native call.")


@pytest.mark.parametrize("kind", FAMILIES)
@sampled
def test_each_family_is_one_native_call_for_any_length(kind, graphs):
    plain, model = pair(kind)
    for tokens in TOKENS, [row * 2 for row in TOKENS * 2]:
        graphs.clear()
        inputs = inputs_for(kind, tokens)
        assert distance(model(**inputs)[0], plain(**inputs)[0]) < 1e-5
    assert not graphs and fusion_of(model).startswith("The model is one native call")
    assert not ops_run_by(lambda: model(**inputs)) & ARITHMETIC


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "phi", "gpt_neox", "olmo2", "cohere"])
@sampled
def test_other_families_need_no_word_about_them(kind):
    plain, model = pair(kind, head_dim=8)
    assert differ(plain, model) < 1e-5 and fusion_of(model).startswith("The model is one native call.")


def test_a_prompt_and_a_token_share_one_graph_for_all_blocks(graphs):
    plain, model = pair()
    assert_same_tokens(plain, model, prompt := torch.tensor(TOKENS[1:]), attention_mask=prompt > 0)
    blocks = [repr(each) for each in graphs if any(op == "attention" for op, *_ in each.nodes)]
    assert len(blocks) == 6 and len(set(blocks)) == 1 and "update_cache" in blocks[0]


@pytest.mark.parametrize(
    "asked",
    [{}, {"num_beams": 2}, {"do_sample": True}, {"cache_implementation": "static"}],
    ids=lambda each: "".join(each),
)
@sampled
def test_generate_with_padding(asked):
    assert_same_tokens(*pair(), prompts := torch.tensor(TOKENS), attention_mask=prompts > 0, **asked)


def test_assisted_decoding():
    (plain, model), (_, assistant) = pair(), pair()
    prompt, asked = torch.tensor(TOKENS[1:]), {"max_new_tokens": 8, "do_sample": False}
    assert torch.equal(model.generate(prompt, assistant_model=assistant, **asked), plain.generate(prompt, **asked))


@pytest.mark.parametrize("kind", ["gemma3_text", "t5", "whisper", "gpt2"])
@sampled
def test_generate_with_other_caches(kind):
    inputs = inputs_for(kind, TOKENS)
    inputs.pop("decoder_input_ids", None)
    assert_same_tokens(*pair(kind), **inputs)


def test_the_cache_grows_in_place_and_what_was_taken_from_it_never_changes(monkeypatch):
    monkeypatch.setattr("gemmc.torch.programs.rooms._LEAST_ROOM", 2)
    tokens, results = torch.tensor(TOKENS), []
    for model in pair():
        cache = transformers.DynamicCache(config=model.config)
        logits = [model(each, cache=cache).logits for each in (tokens, tokens[:, :1])]
        branch, held = copy.copy(cache), cache.layers[0].keys
        branch.layers, before = list(map(copy.copy, cache.layers)), held.clone()
        for each, column in (cache, 2), (branch, 3):
            logits.append(model(tokens[:, column, None], cache=each).logits)
        is_in_place = cache.layers[0].keys.data_ptr() == held.data_ptr()
        cache.crop(-2)
        logits.append(model(tokens[:, 4:5], cache=cache).logits)
        cache.reorder_cache(torch.tensor([1, 0]))
        for each in cache, branch, copy.deepcopy(branch):
            logits += [model(part, cache=each).logits for part in tokens.split(1, 1)]
        assert torch.equal(held, before)
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            model(tokens[:1, :1], cache=cache)
        results.append(torch.cat(logits, 1))
        memory = weakref.ref(branch.layers[0].keys.untyped_storage())
        branch.reset()
        assert memory() is None
    assert is_in_place and distance(*results) < 1e-5


def test_a_reordered_cache_gets_no_room_until_it_is_left_alone():
    (_, model), tokens = pair(), torch.tensor(TOKENS)
    cache, spare = model(tokens).past_key_values, []
    cache.reorder_cache(torch.tensor([1, 0]))
    for _ in range(3):
        model(tokens[:, :1], cache=cache)
        spare.append((keys := cache.layers[0].keys).stride(1) // keys.shape[3] - keys.shape[2])
    assert spare == [0, 64, 63]


def test_a_sliding_window_grows_in_place_and_a_token_leaves_no_garbage(request):
    (_, model), tokens = pair("gemma3_text"), torch.tensor(TOKENS)
    cache = model(tokens).past_key_values
    for _ in range(2):
        model(tokens[:, :1], cache=cache)
    before = [each.keys.untyped_storage() for each in cache.layers]
    request.addfinalizer(gc.enable)
    gc.disable()
    logits = weakref.ref(model(tokens[:, :1], cache=cache).logits)
    assert logits() is None and before == [each.keys.untyped_storage() for each in cache.layers]


def test_a_token_outside_the_table_raises_as_it_does_in_pytorch():
    _, model = pair()
    for token in 64, -1:
        with pytest.raises(IndexError):
            model(torch.tensor([[3, token]]))


def test_only_a_large_model_takes_a_team_and_it_needs_no_thread_of_it(monkeypatch, request):
    sizes, team_for = [], chains._team_for
    monkeypatch.setattr(chains, "_team_for", lambda layers: sizes.append(team_for(layers)) or sizes[-1])
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    tokens = torch.tensor(TOKENS)
    pair()[1](tokens)
    assert set(sizes) == {1}
    plain, model = pair(hidden_size=128, intermediate_size=1024)
    for threads in 3, 1:
        torch.set_num_threads(threads)
        assert distance(model(tokens).logits, plain(tokens).logits) < 1e-4 and max(sizes) == 3
        with pytest.raises(IndexError):
            model(tokens + 60)


def test_a_hook_leaves_each_block_one_call_and_sees_real_tensors():
    (plain, model), seen = pair(), []
    assert differ(plain, model) < 1e-5
    handles = [
        each.model.layers[1].register_forward_hook(lambda block, _, y: seen.append((block, y)) or 2 * y)
        for each in (plain, model)
    ]
    assert differ(plain, model) < 1e-5
    assert [block for block, _ in seen] == [each.model.layers[1] for each in (model, plain)] and distance(
        seen[0][1], seen[1][1]
    ) < 1e-5
    assert "model is not fused: its layers.1 has a hook" in fusion_of(model) and "3 of 3 blocks are fused" in fusion_of(
        model
    )
    for handle in handles:
        handle.remove()
    assert differ(plain, model) < 1e-5 and fusion_of(model).startswith("The model is one native call.")


def test_hidden_states_come_out_of_the_one_call():
    plain, model = pair()
    wanted, got = (each(torch.tensor(TOKENS), output_hidden_states=True).hidden_states for each in (plain, model))
    assert distance(torch.stack(got), torch.stack(wanted)) < 1e-5 and differ(plain, model) < 1e-5
    assert fusion_of(model).startswith("The model is one native call.")


def test_a_patched_function_and_a_block_that_differs_give_eagers_result(monkeypatch):
    plain, model = pair()
    assert differ(plain, model) < 1e-5
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.neg)
    for each in plain, model:
        each.model.layers[2].self_attn.scaling = 2.0
    assert differ(plain, model) < 1e-5 and fusion_of(model).startswith("The model is one native call.")


def test_a_lora_adapter_stays_fused():
    peft = optional("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    plain, model = (torch.manual_seed(0) and peft.get_peft_model(each, config).eval() for each in pair())
    assert differ(plain, model) < 1e-5 and not ops_run_by(model, torch.tensor(TOKENS)) & ARITHMETIC
    assert "3 of 3 blocks are fused" in fusion_of(model)


def test_a_block_holds_its_layers_only_weights_and_gives_them_back():
    plain, model = pair("llama", "int4", dtype=torch.bfloat16)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, gemmc.torch.Linear)}
    before = copy.deepcopy(model.state_dict())
    plain.get_input_embeddings().weight.copy_(model.get_input_embeddings().weight)
    for name, layer in layers.items():
        plain.get_submodule(name).weight.copy_(layer.weight)
    assert differ(plain, model) < 4e-2 and fusion_of(model).startswith("The model is one native call.")
    assert all(each._current()._layer is None and each._current().matrix.held().is_packed for each in layers.values())
    assert all(torch.equal(each, model.state_dict()[key]) for key, each in before.items())


def test_a_fused_model_is_copied_saved_compiled_and_freed():
    plain, model = pair()
    saved = pickle.dumps(model)
    assert type(model) is type(plain) and b"gemmc.torch.tracing" not in saved
    for twin in copy.deepcopy(model), pickle.loads(saved):
        assert differ(plain, twin) < 1e-5 and fusion_of(twin).startswith("The model is one native call.")
        twin.load_state_dict({name: 2 * each for name, each in twin.state_dict().items()})
        assert differ(plain, twin) > 0.1 and differ(plain, model) < 1e-5
    gc.collect()
    gc.disable()
    try:
        packed, twin = weakref.ref(twin.model.layers[0].mlp.up_proj._current().matrix.held()), None
        assert packed() is None
    finally:
        gc.enable()
    assert differ(plain, torch.compile(model, backend="eager", fullgraph=True)) < 1e-5


def test_the_backend_runs_the_same_table():
    torch.compiler.reset()
    plain, model = pair("bert")
    fast, tokens = compiled(model), torch.tensor(TOKENS)
    assert differ(plain, fast) < 1e-5 and not ops_run_by(fast, tokens) & ARITHMETIC


@sampled
@pytest.mark.parametrize("backend", ["gemmc", "eager"])
def test_a_model_whose_head_is_its_packed_table_can_be_compiled(backend):
    torch.compiler.reset()
    (_, model), tokens = pair("llama", "int8", tie_word_embeddings=True, num_hidden_layers=1), torch.tensor(TOKENS)
    assert distance(torch.compile(model, backend=backend, fullgraph=True)(tokens).logits, model(tokens).logits) < 1e-5


def test_skip_keeps_the_modules_round_it_apart():
    plain, model = pair(skip="layers.0.input_layernorm")
    assert differ(plain, model) < 1e-5
    assert "model.layers.0 is not fused: skipped by" in fusion_of(model) and "2 of 3 blocks are fused" in fusion_of(
        model
    )


def test_a_warm_start_neither_traces_nor_compiles():
    script = f"""
import sys, torch, transformers, gemmc.torch
if sys.argv[1] == "warm":
    gemmc.torch.tracing.fused.traced = None
model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("bert", **{TEXT})).eval()
with torch.no_grad():
    wanted = model(tokens := torch.tensor({TOKENS}))[0]
    torch.testing.assert_close(gemmc.torch.optimize(model)(tokens)[0], wanted)
assert "The model is one native call" in gemmc.torch.report(model)
print("torch_mlir" in sys.modules)
"""
    run_python(script, "cold")
    assert run_python(script, "warm") == "False\n"
