"""Whole models under PyTorch: gemmc by both routes, beside eager f32, `quantize_dynamic`, Inductor and llama.cpp.

python -m benchmarks.models [--models smollm2 minilm distilgpt2] [--leave-out Inductor ...]

Inductor needs a C++ compiler (`CXX`), and its libstdc++ in `LD_PRELOAD` if that is newer than the system's.
Set `LLAMA_BIN` to the folder of llama.cpp's programs to have it as well. Build it with `GGML_NATIVE=ON`: a generic
build can be three to four times slower.

The contenders take turns in one process, and a time is the best of twelve rounds. A token is the median of 24 after the
prefill. Inductor has frozen weights. Perplexity is over 4096 tokens of Python's language reference, scored as llama.cpp
does. The logits' error is their relative distance from eager's, and the cosine is between sentence embeddings.
`quantize_dynamic` does not convert GPT-2's `Conv1D`.
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch._inductor.config
import transformers

import gemmc.torch
from gemmc.machine.host import host

from . import markdown

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
}
THREADS, PROMPT, DECODED, WINDOW, WINDOWS = 2, 256, 24, 512, 8
TEXT = " ".join(" ".join(topics[name] for name in ("types", "execmodel", "objects", "naming")).split())
EAGER = "eager f32"

Timer = Callable[[], list[float]]  # the seconds of each phase


def _compiled(model: Any, backend: str) -> Any:
    model.forward = torch.compile(model.forward, backend=backend)
    return model


def _quantize_dynamic(model: Any) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8, inplace=True)


_int8, _int4 = (partial(gemmc.torch.optimize, weights=each, activations="int8-block") for each in ("int8", "int4"))
CONTENDERS: dict[str, Callable[[Any], Any]] = {
    EAGER: lambda model: model,
    "`quantize_dynamic`": _quantize_dynamic,
    "Inductor": partial(_compiled, backend="inductor"),
    "`optimize`": gemmc.torch.optimize,
    '`backend="gemmc"`': partial(_compiled, backend="gemmc"),
    "`optimize`, int8": _int8,
    "`optimize`, int4": _int4,
    "both, int8": lambda model: _compiled(_int8(model), "gemmc"),
}

CONVERT = """
import sys, time, torch, transformers
torch.set_num_threads(int(sys.argv[2]))
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
start = time.perf_counter()
import gemmc
gemmc.torch.optimize(model, weights="int8", activations="int8-block")
print(time.perf_counter() - start)
"""


def _generation(model: Any, prompt: torch.Tensor) -> list[float]:
    """The prefill, and the median token after it: the calls that `generate` makes."""
    stamps, tokens, cache = [time.perf_counter()], prompt, transformers.DynamicCache(config=model.config)
    for _ in range(1 + DECODED):
        tokens = model(tokens, cache=cache, logits_to_keep=1).logits.argmax(-1)
        stamps.append(time.perf_counter())
    return [stamps[1] - stamps[0], float(torch.tensor(stamps[1:], dtype=torch.float64).diff().median())]


def _encoding(model: Any, tokens: torch.Tensor) -> list[float]:
    def once() -> float:
        start = time.perf_counter()
        model(tokens)
        return time.perf_counter() - start

    return [statistics.median(once() for _ in range(5))]


def _perplexity(model: Any, tokens: torch.Tensor) -> float:
    """Over the second half of each window, as llama.cpp's is."""
    losses = [
        torch.nn.functional.cross_entropy(
            model(window[None], use_cache=False).logits[0, WINDOW // 2 : -1], window[WINDOW // 2 + 1 :]
        )
        for window in tokens[: WINDOWS * WINDOW].view(WINDOWS, WINDOW)
    ]
    return float(torch.stack(losses).mean().exp())


def _llama(program: str, *arguments: object) -> str:
    command = [str(each) for each in (Path(os.environ["LLAMA_BIN"], f"llama-{program}"), *arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr * (program == "perplexity")


def _llama_cpp(model: Any, tokenizer: Any, folder: Path) -> tuple[Timer, str]:
    from .gguf_export import write_gguf

    f16, q4, text = folder / "f16.gguf", folder / "q4_0.gguf", folder / "text.txt"
    write_gguf(model, f16, "F16", tokenizer)
    text.write_text(TEXT, "utf-8")
    _llama("quantize", f16, q4, "Q4_0")
    scored = _llama("perplexity", "-m", q4, "-f", text, "-c", WINDOW, "--chunks", WINDOWS, "-t", THREADS, "--no-escape")

    def timer() -> list[float]:
        phases = ("-p", PROMPT, "-n", 0), ("-p", 0, "-n", DECODED, "-d", PROMPT)
        runs = (json.loads(_llama("bench", "-m", q4, "-t", THREADS, "-r", 1, "-o", "json", *each)) for each in phases)
        return [run[0]["avg_ns"] / 1e9 / count for run, count in zip(runs, (1, DECODED), strict=True)]

    return timer, f"{float(scored.partition('Final estimate: PPL =')[2].split()[0]):.2f}"


def _race(timers: Mapping[str, Timer], rounds: int) -> dict[str, list[float]]:
    """They take turns. A phase's time is its best, after a round that warms up and compiles."""
    times: dict[str, list[list[float]]] = {name: [] for name in timers}
    for _ in range(1 + rounds):
        for name, timer in timers.items():
            time.sleep(0.1)
            times[name].append(timer())
    return {name: [min(phase) for phase in zip(*each[1:], strict=True)] for name, each in times.items()}


def _table(title: str, phases: list[str], times: dict[str, list[float]], columns: dict[str, dict[str, str]]) -> str:
    header = [title, *(cell for phase in phases for cell in (f"{phase}, ms", "speed-up")), *columns]
    rows = []
    for name, own in times.items():
        pairs = zip(own, times[EAGER], strict=True)
        cells = [cell for ours, eager in pairs for cell in (f"{1e3 * ours:.1f}", f"{eager / ours:.2f}")]
        rows.append([name, *cells, *(column.get(name, "") for column in columns.values())])
    return markdown(header, rows)


def compare(name: str, contenders: list[str], rounds: int, folder: Path) -> str:
    is_encoder, tokenizer = name == "minilm", transformers.AutoTokenizer.from_pretrained(MODELS[name])
    kind = transformers.AutoModel if is_encoder else transformers.AutoModelForCausalLM
    original = kind.from_pretrained(MODELS[name], dtype=torch.float32)
    tokens = torch.tensor(tokenizer(TEXT, add_special_tokens=False, verbose=False).input_ids)
    torch.compiler.reset()
    models = {each: CONTENDERS[each](copy.deepcopy(original)) for each in contenders}
    if is_encoder:
        batch = tokens[: 8 * 128].view(8, 128)
        embeddings = {each: model(batch).last_hidden_state.mean(1) for each, model in models.items()}
        cosines = {each: f"{torch.cosine_similarity(y, embeddings[EAGER]).min():.5f}" for each, y in embeddings.items()}
        times = _race({each: partial(_encoding, model, batch) for each, model in models.items()}, rounds)
        return _table(name, ["8 x 128 tokens"], times, {"least cosine": cosines})

    prompt = tokens[None, :PROMPT]
    timers: dict[str, Timer] = {each: partial(_generation, model, prompt) for each, model in models.items()}
    perplexities = {
        each: f"{_perplexity(model, tokens):.2f}" for each, model in models.items() if "forward" not in vars(model)
    }
    if name == "smollm2" and "LLAMA_BIN" in os.environ:
        timers["llama.cpp, Q4_0"], perplexities["llama.cpp, Q4_0"] = _llama_cpp(original, tokenizer, folder)
    times, distances = _race(timers, rounds), {}
    for each, model in models.items():
        cache = transformers.DynamicCache(config=model.config)
        got, exact = model(prompt, cache=cache, logits_to_keep=1).logits, original(prompt).logits[:, -1:]
        distances[each] = f"{(got - exact).norm() / exact.norm():.0e}"
    columns = {"perplexity": perplexities, "logits' error": distances}
    return _table(name, [f"{PROMPT}-token prefill", "a token"], times, columns)


def conversion_times(folder: Path) -> str:
    command = [sys.executable, "-c", CONVERT, MODELS["smollm2"], str(THREADS)]
    environment = os.environ | {"GEMMC_CACHE": "1", "GEMMC_CACHE_DIR": str(folder / "cache")}
    cold, *warm = (
        float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)) for _ in range(4)
    )
    return f"Converting smollm2 to int8 takes {cold:.1f} s from an empty cache, then {statistics.median(warm):.1f} s."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--leave-out", nargs="+", default=[], metavar="WORD", help="contenders with it in their name")
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    contenders = [each for each in CONTENDERS if each == EAGER or not any(word in each for word in arguments.leave_out)]
    torch.set_num_threads(THREADS)
    torch._dynamo.config.recompile_limit = 64  # the contenders share one `forward`
    torch._inductor.config.freezing = True  # which lets it prepack the weights
    print(f"{host().model}, {THREADS} threads.")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["GEMMC_CACHE_DIR"] = folder  # no tuning results, but layers of one shape share their compile
        for name in arguments.models:
            print(f"\n{compare(name, contenders, arguments.rounds, Path(folder))}", flush=True)
        if "smollm2" in arguments.models:
            print(f"\n{conversion_times(Path(folder))}")


if __name__ == "__main__":
    main()
