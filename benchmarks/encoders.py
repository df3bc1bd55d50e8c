"""Encoders of text, images and speech for `whole.py`, from ONNX files. They take turns in one process.

For int8 the peers open the publisher's quantized file, and gemmc quantizes the float one. MiniLM also runs through
`gemmc.torch.optimize`.
"""

from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
import openvino
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_static

import gemmc
from gemmc.arrays.accuracy import relative_error
from gemmc.commands.measure import race

from .decoders import Times

_INT8 = {"weights": "int8", "activations": "int8-block"}


def _contenders(ours: str, theirs: str, threads: int, **scheme: Any) -> dict[str, Any]:
    """Each takes a dict of arrays, and gives the first output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(theirs, options, ["CPUExecutionProvider"])
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(theirs, "CPU", settings).create_infer_request()
    layer = gemmc.compile(gemmc.from_onnx(ours, **scheme), threads=threads)
    return {
        "gemmc": lambda feed: layer(**feed),
        "ONNX Runtime": lambda feed: session.run(None, feed)[0],
        "OpenVINO": lambda feed: request.infer(feed)[0],
    }


def _race(runs: dict[str, Any], feed: dict[str, Any], exact: Any, tolerance: float, rounds: int) -> dict[str, float]:
    for name in (name for name in runs if name.startswith("gemmc")):
        if not (error := relative_error(runs[name](feed), exact.numpy())) < tolerance:
            raise SystemExit(f"{name} is off by {error:.1e}")
    return race({name: partial(run, feed) for name, run in runs.items()}, 3 * rounds)


def _minilm(scheme: dict[str, Any], _: Path, threads: int, rounds: int) -> Times:
    names = "model", "model_quantized" if scheme else "model"
    ours, theirs = (hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx") for name in names)
    eager, model = (transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2") for _ in range(2))
    gemmc.torch.optimize(model, **scheme)
    runs, times = _contenders(ours, theirs, threads, **scheme), {}
    runs["gemmc.torch"] = lambda feed: model(**{name: torch.from_numpy(x) for name, x in feed.items()})[0].numpy()
    for shape in (1, 16), (8, 128), (1, 512):
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        exact = eager(torch.from_numpy(ids))[0]
        times["{} x {} tokens".format(*shape)] = _race(runs, feed, exact, 0.1 if scheme else 1e-4, rounds)
    return times


def _exported(name: str, work: str, shape: tuple[int, ...], folder: Path, threads: int, rounds: int) -> Times:
    return {
        work: race_export(transformers.AutoModel.from_pretrained(name), torch.randn(shape), folder, threads, rounds)
    }


def race_export(model: Any, x: torch.Tensor, folder: Path, threads: int, rounds: int) -> dict[str, float]:
    """Exports a model, or its encoder, to `model.onnx`, and returns each contender's seconds."""
    model = _FirstOutput(model.get_encoder() if model.config.is_encoder_decoder else model).eval()
    torch.onnx.export(model, (x,), path := str(folder / "model.onnx"), input_names=["x"], dynamo=False)
    return _race(_contenders(path, path, threads), {"x": x.numpy()}, model(x), 1e-4, rounds)


def race_in_static_int8(x: torch.Tensor, folder: Path, threads: int, rounds: int) -> dict[str, float]:
    """Does the same for what ONNX Runtime's quantizer makes of that export.

    The reference is ONNX Runtime with its optimizer off, whose sums cannot saturate. A near tie that goes the other way
    changes all later layers a little.
    """
    feed, path, plain = {"x": x.numpy()}, str(folder / "int8.onnx"), onnxruntime.SessionOptions()
    samples = SimpleNamespace(get_next=partial(next, iter([feed]), None))
    quantize_static(folder / "model.onnx", path, samples, per_channel=True, activation_type=QuantType.QUInt8)
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    exact = torch.from_numpy(onnxruntime.InferenceSession(path, plain).run(None, feed)[0])
    return _race(_contenders(path, path, threads), feed, exact, 0.1, rounds)


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[0]


MODELS = {
    "MiniLM f32": partial(_minilm, {}),
    "MiniLM int8": partial(_minilm, _INT8),
    "ResNet-50 f32": partial(_exported, "microsoft/resnet-50", "one image", (1, 3, 224, 224)),
    "Whisper-tiny's encoder f32": partial(_exported, "openai/whisper-tiny", "30 s of speech", (1, 80, 3000)),
}
