"""The figures for the default int4 in docs/quantization.md: its size and its distance from f32, beside Q4_0's.

python -m benchmarks.int4 [MODEL ...] [--text FILE] [--tokens N]

Q4_0 is as the `gguf` package rounds it, with the head and the table of tokens in Q8_0, and runs on its dequantized
weights. Activations are f32. The default text is Python's language reference.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import torch
import transformers

import gemmc.torch
from gemmc.torch.models.closeness import closeness, windows_of
from gemmc.torch.models.summary import bytes_of

from . import markdown

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
TOPICS = "types", "execmodel", "objects", "naming"


def round_to_q4_0(model: Any) -> int:
    """Rounds a Transformers model's floats in place, and returns the bytes that its parameters would take."""
    kinds = {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            kinds[layer.weight] = gguf.GGMLQuantizationType.Q4_0, isinstance(layer, transformers.Conv1D)
    for layer in model.get_input_embeddings(), model.get_output_embeddings():
        kinds[layer.weight] = gguf.GGMLQuantizationType.Q8_0, False
    size = bytes_of(model)
    for weight, (kind, is_transposed) in kinds.items():
        rows = weight.data.T if is_transposed else weight.data
        blocks = gguf.quantize(rows.contiguous().numpy(), kind)
        rows.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
        size += blocks.nbytes - weight.nbytes
    return size


def rows_for(name: str, text: str, tokens: int) -> list[list[str]]:
    original, rounded = (transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    windows = windows_of(text, transformers.AutoTokenizer.from_pretrained(name), original.config, tokens)
    contenders = {"Q4_0, with a Q8_0 head": (rounded, round_to_q4_0(rounded))}
    for title, group_size in ('`"int4"`', None), ('`"int4"`, `group_size=32`', 32):
        model = gemmc.torch.from_pretrained(name, weights="int4", group_size=group_size)
        contenders[title] = model, bytes_of(model)
    rows = []
    for title, (model, size) in contenders.items():
        found = closeness(model, original, windows)
        rows.append(["", title, f"{size / 2**20:.1f}", f"{found.perplexity:.2f}", f"{found.kl_divergence:.3f}"])
    first = [name.rpartition("/")[2], "f32", f"{bytes_of(original) / 2**20:.1f}", f"{found.original_perplexity:.2f}"]
    return [[*first, "0"], *rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()
    reference = " ".join(word for name in TOPICS for word in topics[name].split())
    text = arguments.text.read_text("utf-8-sig") if arguments.text else reference
    rows = [row for name in arguments.models for row in rows_for(name, text, arguments.tokens)]
    print(markdown(["Model", "Weights", "MiB", "Perplexity", "KL divergence"], rows))


if __name__ == "__main__":
    main()
