"""Many kinds of encoder from ONNX, in f32 and some in static int8, beside ONNX Runtime and OpenVINO. Prints Markdown.

    python -m benchmarks.families [--threads 2]

Each has Transformers' default sizes, but for those below, and random weights. A kernel that `gemmc.profile` shows far
from its limit on one of these is slow for a whole family of models.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers

from gemmc.machine.host import host

from . import counted, encoders, markdown

_IMAGE, _TOKENS, _SAMPLES = (1, 3, 224, 224), (1, 256), (1, 32000)
_SHALLOW = {"num_hidden_layers": 4}
_SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536, "num_hidden_layers": 6}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}

FAMILIES: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2", "regnet", "convnext", "poolformer"), (_IMAGE, {})),
    **dict.fromkeys(("swin", "levit", "segformer", "pvt_v2", "swiftformer"), (_IMAGE, {})),
    "efficientnet": (_IMAGE, _B0),
    "vit": (_IMAGE, _SMALL),
    **dict.fromkeys(("t5", "mobilebert", "electra"), (_TOKENS, {})),
    **dict.fromkeys(("mpnet", "modernbert"), (_TOKENS, _SHALLOW)),
    "deberta-v2": (_TOKENS, _SMALL | _RELATIVE),
    **dict.fromkeys(("wav2vec2", "wavlm"), (_SAMPLES, _SHALLOW)),
}
ALSO_IN_INT8 = "mobilenet_v1", "mobilenet_v2", "regnet", "convnext", "efficientnet", "vit"


def _random_model(name: str, sizes: dict[str, Any]) -> Any:
    """Transformers' own first weights for convolutions would shrink an image to denormals."""
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(1)
            module.bias.normal_(0, 0.1)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    threads, ratios = parser.parse_args().threads, defaultdict[str, dict[str, float]](dict)
    inputs = {_IMAGE: "An image", _TOKENS: "256 tokens", _SAMPLES: "2 s of speech"}
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    for name, (shape, sizes) in FAMILIES.items():
        x = torch.randint(100, 20000, shape) if shape == _TOKENS else torch.randn(shape)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            races = {"f32": encoders.race_export(_random_model(name, sizes), x, Path(folder), threads, rounds=2)}
            if name in ALSO_IN_INT8:
                races["static int8"] = encoders.race_in_static_int8(x, Path(folder), threads, rounds=2)
        for mode, seconds in races.items():
            ours = seconds.pop("gemmc")
            ratios[f"{inputs[shape]}, {mode}"][name] = min(seconds.values()) / ours
    rows = [[work, f"{statistics.geometric_mean(own.values()):.2f}", _listed(own)] for work, own in ratios.items()]
    print(f"{host().model}, {counted(threads)}.\n")
    print(markdown(["Input", "Mean", "Ratios"], rows))


def _listed(ratios: dict[str, float]) -> str:
    return ", ".join(f"{name} {ratios[name]:.2f}" for name in sorted(ratios, key=ratios.__getitem__))


if __name__ == "__main__":
    main()
