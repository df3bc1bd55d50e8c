"""Language models for `whole.py`. Everyone opens the same GGUF file.

gemmc runs under Transformers' `generate`, with `"int8-block"` activations. A peer counts with the better of flash
attention on and off, and repacks its weights. Each time is the least of the rounds.

The floor is the same `generate` on a model that computes nothing. It only reads as many bytes as the weights and the
cache have. To be quicker takes fewer bytes, or reading them while Transformers runs.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import torch
import transformers

import gemmc
from gemmc.profiling import limits
from gemmc.torch.hosting import torch_parallel_for

from .formats import random_blocks
from .gguf_export import write_gguf

PEERS = {"llama.cpp": "LLAMA_BIN", "ik_llama.cpp": "IK_LLAMA_BIN"}
FLOOR = "floor"
_PROMPTS, _TOKENS = (256, 2048), 24

Times = dict[str, dict[str, float]]  # seconds, by work and by contender


def _smollm2(kind: str, path: Path) -> None:
    write_gguf(transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), path, kind)


def _random_llama(path: Path) -> None:
    """Has the sizes of Llama 3.2 1B, and Q6_K for the table and for half the values and down projections."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    rng = np.random.default_rng(0)

    def tensor(name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, gguf.GGMLQuantizationType]:
        if len(shape) == 1:
            return np.ones(shape, np.float32), gguf.GGMLQuantizationType.F32
        is_wide = "embed" in name or (("v_proj" in name or "down_proj" in name) and int(name.split(".")[2]) % 2)
        kind = "Q6_K" if is_wide else "Q4_K"
        return random_blocks(kind, shape[0], shape[1], rng).reshape(shape[0], -1), gguf.GGMLQuantizationType[kind]

    write_gguf(model, path, tensor)


class _Stamps(list[float]):
    """A streamer, which `generate` gives the prompt and then each token."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _gemmc(model: Any, prompt: int) -> tuple[float, float]:
    lengths, stamps = dict.fromkeys(("min_new_tokens", "max_new_tokens"), 1 + _TOKENS), _Stamps()
    model.generate(torch.randint(3, 1000, (1, prompt)), **lengths, do_sample=False, streamer=stamps)
    return stamps[1] - stamps[0], (stamps[-1] - stamps[1]) / _TOKENS


def _floor(model: Any, path: Path, threads: int, prompt: int) -> Callable[[], tuple[float, float]]:
    weights, outputs = (
        sum(each.n_bytes for each in gguf.GGUFReader(path).tensors),
        model(torch.ones(1, 1, dtype=torch.long)),
    )
    each_token = sum(2 * (layer.keys.numel() + layer.values.numel()) for layer in outputs.cache.layers)  # in bf16
    probe = limits.memory(weights + prompt * each_token, threads, torch_parallel_for())

    def only_read(**_: object) -> Any:
        probe.run()
        return outputs

    def phases() -> tuple[float, float]:
        with mock.patch.object(model, "_compiled_call_impl", only_read):
            return _gemmc(model, prompt)

    return phases


def _peer(variable: str, path: Path, threads: int, prompt: int) -> tuple[float, float]:
    is_ik = variable == PEERS["ik_llama.cpp"]
    program, own = Path(os.environ[variable], "llama-bench"), "-rtr 1 -w 0" if is_ik else "--no-warmup"
    after = f"-p 0 -n 0 -gp {prompt},{_TOKENS}" if is_ik else f"-p 0 -n {_TOKENS} -d {prompt}"

    def seconds(phase: str) -> float:
        options = f"-t {threads} -r 1 -o json -fa 0,1 {own} {phase}".split()
        printed = subprocess.run([program, "-m", path, *options], capture_output=True, check=True).stdout
        return float(min(each["avg_ns"] for each in json.loads(printed))) / 1e9

    return seconds(f"-p {prompt} -n 0"), seconds(after) / _TOKENS


def _time(write: Callable[[Path], None], folder: Path, threads: int, rounds: int) -> Times:
    write(path := folder / "model.gguf")
    model = gemmc.torch.from_pretrained(path, activations="int8-block")
    _gemmc(model, 16)
    times: Times = {}
    runs: dict[str, Callable[[], tuple[float, float]]]
    for prompt in _PROMPTS:
        runs = {"gemmc": partial(_gemmc, model, prompt), FLOOR: _floor(model, path, threads, prompt)}
        runs |= {name: partial(_peer, at, path, threads, prompt) for name, at in PEERS.items()}
        taken = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
        for phase, work in enumerate((f"a prompt of {prompt}", f"a token after {prompt}")):
            times[work] = {name: min(each[name][phase] for each in taken) for name in runs if phase or name != FLOOR}
    return times


MODELS = {
    "Llama 1B Q4_K_M": partial(_time, _random_llama),
    **{f"SmolLM2-135M {kind}": partial(_time, partial(_smollm2, kind)) for kind in ("Q8_0", "Q4_0")},
}
