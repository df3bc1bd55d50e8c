"""The decoder in `examples/`, with small random weights, beside Transformers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from exported import ExportedLayer
from helpers import assert_close, optional

import gemmc

EXAMPLE = Path(__file__).parents[2] / "examples" / "decoder.py"
PROMPT = list(range(3, 40, 3))


@pytest.fixture(scope="module")
def decoder():
    torch, transformers = optional("torch"), optional("transformers")
    torch.manual_seed(0)
    config = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config |= {"vocab_size": 50, "intermediate_size": 48, "rms_norm_eps": 1e-5, "rope_theta": 1e5}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, initializer_range=0.3)).eval()
    with torch.no_grad():
        tokens = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=8, eos_token_id=None)
        logits = model(tokens).logits[0].numpy()
    example = runpy.run_path(EXAMPLE)
    graph = example["decoder"](config, {name: each.numpy() for name, each in model.state_dict().items()})
    return graph, lambda layer: list(example["generate"](layer, config, PROMPT, 8)), tokens[0].tolist(), logits


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 100


def test_it_gives_transformers_logits_and_tokens(decoder):
    graph, generate, tokens, logits = decoder
    layer = gemmc.compile(graph)
    assert PROMPT + generate(layer) == tokens
    assert_close(layer(np.array(tokens), 0, *np.empty((4, 2, 30, 16), np.float32)), logits[-1], 1e-4)


def test_it_gives_those_tokens_in_c(decoder):
    graph, generate, tokens, _ = decoder
    assert PROMPT + generate(ExportedLayer(graph, "host")) == tokens
