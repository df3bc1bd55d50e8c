"""ResNet-50's distinct convolutions, and some of other kinds, beside oneDNN with prepacked weights.

python -m benchmarks.convolutions [--threads 1 2] [--modes f32 int8] [--batch 1] [--only TEXT]

Both have the channels last, fuse a bias and a ReLU, and allocate their results. oneDNN is called through PyTorch's ops.
In int8 the image and the result are u8. gemmc's batch is dynamic. A † marks a result of oneDNN's that was wrong.
"""

import argparse
import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import gemmc
from gemmc import ops
from gemmc.arrays.accuracy import TOLERANCES, relative_error
from gemmc.arrays.conversion import Array
from gemmc.commands.measure import race
from gemmc.commands.timed_linear import TimedCall
from gemmc.machine.host import host

from . import counted, markdown, without_cache

_SCALE, _ZERO_POINT = 1 / 32, 0  # of int8 images, which a ReLU has made


class Shape(NamedTuple):
    size: int
    channels: int
    filters: int
    taps: int
    stride: int = 1
    groups: int = 1
    is_transposed: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": (self.taps - 1) // 2, "groups": self.groups}

    def __str__(self) -> str:
        kind = " depthwise" if self.groups == self.channels else f" in {self.groups} groups" * (self.groups > 1)
        stride = f" /{self.stride}" * (self.stride > 1) + " transposed" * self.is_transposed
        return f"{self.taps}x{self.taps}{stride}{kind}, {self.channels} to {self.filters}, on {self.size}²"


def _resnet_50() -> Iterator[Shape]:
    yield Shape(224, 3, 64, 7, 2)
    size, channels = 56, 64
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        yield from (Shape(size, channels, width, 1), Shape(size, width, width, 3, stride))
        yield Shape(size, channels, 4 * width, 1, stride)
        size, channels = size // stride, 4 * width
        yield from (Shape(size, width, channels, 1), Shape(size, channels, width, 1), Shape(size, width, width, 3))


RESNET_50 = list(dict.fromkeys(_resnet_50()))
OTHERS = [
    Shape(224, 3, 32, 3, 2),
    Shape(112, 32, 32, 3, 1, 32),
    Shape(56, 144, 144, 3, 2, 144),
    Shape(14, 576, 576, 3, 1, 576),
    Shape(28, 192, 192, 7, 1, 192),
    Shape(28, 256, 256, 3, 1, 32),
    Shape(32, 128, 64, 4, 2, is_transposed=True),
]


def _tensor(image: Array) -> torch.Tensor:
    return torch.tensor(image).movedim(-1, 1)


def _graph(shape: Shape, x: Array, w: Any, bias: Array) -> gemmc.Graph:
    graph, is_int8 = gemmc.Graph(), x.dtype == np.uint8
    image = graph.input("x", ("N", *x.shape[1:]), x.dtype)
    image = ops.dequantize(image, _SCALE, _ZERO_POINT) if is_int8 else image
    y = (ops.conv_transpose if shape.is_transposed else ops.conv)(image, w, bias, channels_last=True, **shape.settings)
    graph.output(ops.quantize(ops.relu(y), _SCALE, _ZERO_POINT, "u8") if is_int8 else ops.relu(y))
    return graph


def problem(shape: Shape, mode: str, batch: int) -> tuple[gemmc.Graph, Array, TimedCall] | None:
    """With a bias and a ReLU, and in int8 a requantized result. The last is oneDNN's."""
    rng, depth = np.random.default_rng(0), shape.taps**2 * shape.channels // shape.groups
    first, second = (shape.filters, shape.channels)[:: -1 if shape.is_transposed else 1]
    x = rng.standard_normal((batch, shape.size, shape.size, shape.channels), np.float32)
    w = rng.standard_normal((first, second // shape.groups, shape.taps, shape.taps), np.float32) * depth**-0.5
    bias, sizes = rng.standard_normal(shape.filters, np.float32), list(_tensor(x).shape)
    stride, padding, dilation = ([each] * 2 for each in (shape.stride, shape.settings["padding"], 1))
    relu: tuple[Any, ...] = "relu", [], ""
    if mode == "f32":
        name = "convolution_transpose" if shape.is_transposed else "convolution"
        geometry = padding, *[[0, 0]] * shape.is_transposed, stride, dilation, shape.groups
        packed = getattr(torch.ops.mkldnn, f"_reorder_{name}_weight")(torch.tensor(w), *geometry, sizes)
        run = getattr(torch.ops.mkldnn, f"_{name}_pointwise").default
        return _graph(shape, x, w, bias), x, partial(run, _tensor(x), packed, torch.tensor(bias), *geometry, *relu)
    if shape.is_transposed:  # which PyTorch has no such op for
        return None
    x, scales = (np.abs(x) / _SCALE).clip(0, 255).astype(np.uint8), np.abs(w).max((1, 2, 3), keepdims=True) / 127
    codes, by_filter = np.rint(w / scales).astype(np.int8), torch.tensor(scales.ravel())
    geometry = stride, padding, dilation, shape.groups
    packed = torch.ops.onednn.qconv_prepack(torch.tensor(codes), by_filter, _SCALE, _ZERO_POINT, *geometry, sizes)
    operands = _tensor(x), _SCALE, _ZERO_POINT, packed, by_filter, by_filter.long() * 0, torch.tensor(bias)
    run = partial(torch.ops.onednn.qconv_pointwise.default, *operands, *geometry, _SCALE, _ZERO_POINT, None, *relu)
    return _graph(shape, x, ops.dequantize(codes, scales), bias), x, run


class Result(NamedTuple):
    seconds: float
    speedup: float
    is_peer_wrong: bool

    def __str__(self) -> str:
        return f"{self.speedup:.2f}{' †' * self.is_peer_wrong} ({1e6 * self.seconds:.0f})"


def measure(shape: Shape, mode: str, batch: int, threads: int, rounds: int) -> Result | None:
    """Both allocate their results."""
    torch.set_num_threads(threads)
    if (found := problem(shape, mode, batch)) is None:
        return None
    graph, x, peer = found
    ours, exact = partial(gemmc.compile(graph, threads=threads), x), gemmc.reference(graph, x)

    def is_wrong(y: Array) -> bool:
        if mode == "f32":
            return not relative_error(y, exact) <= TOLERANCES["f32"]
        return bool(np.abs(y - exact.astype(int)).max() > 1)  # a near tie may round either way

    if is_wrong(ours()):
        raise SystemExit(f"gemmc is wrong on {shape} in {mode}")
    seconds = race({"gemmc": ours, "oneDNN": peer}, rounds)
    return Result(seconds["gemmc"], seconds["oneDNN"] / seconds["gemmc"], is_wrong(peer().movedim(1, -1).numpy()))


def main() -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--modes", nargs="+", choices=["f32", "int8"], default=["f32", "int8"])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the rows that have this in their names")
    arguments = parser.parse_args()
    columns = list(itertools.product(arguments.modes, arguments.threads))
    print(f"{host().model}, a batch of {arguments.batch}. Each cell is oneDNN's time over gemmc's, and gemmc's in µs.")
    for title, shapes in {"ResNet-50": RESNET_50, "Others": OTHERS}.items():
        results = {
            str(shape): [measure(shape, mode, arguments.batch, threads, arguments.rounds) for mode, threads in columns]
            for shape in shapes
            if arguments.only in f"{title} {shape}"
        }
        rows = [[name, *(str(each or "") for each in row)] for name, row in results.items()]
        if results and shapes is RESNET_50:
            speedups = ([each.speedup for each in column if each] for column in zip(*results.values(), strict=True))
            rows.append(["**geometric mean**", *(f"**{statistics.geometric_mean(each):.2f}**" for each in speedups)])
        print(f"\n{markdown([title, *(f'{mode}, {counted(threads)}' for mode, threads in columns)], rows)}", flush=True)


if __name__ == "__main__":
    main()
