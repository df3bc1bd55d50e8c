"""Times gemmc and its peers, and draws the README's chart.

python -m benchmarks.chart [--threads 2] [--output docs/speed.svg]
"""

import argparse
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from gemmc.commands.measure import Measurement
from gemmc.machine.host import host
from gemmc.process.progress import progress_bar

from . import without_cache
from .modes import MODES, run

PANELS = {"1x14336x4096": "One token", "128x4096x4096": "128 tokens"}
ROWS = ("w4a8", "w4", "w8", "int8", "bf16", "f32")
# The contenders that get a bar. A lead is over all that ran, NumPy on widened operands included.
LIBRARIES = {
    "gemmc": ("gemmc", "#d1495b"),
    "numpy": ("NumPy", "#a0a0a0"),
    "torch": ("PyTorch", "#edae49"),
    "onednn": ("oneDNN", "#00798c"),
    "fbgemm": ("FBGEMM", "#9b5de5"),
    "onnxruntime": ("ONNX Runtime", "#66a182"),
    "llama.cpp": ("llama.cpp", "#30638e"),
}


def new_figure(height: float) -> Figure:
    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "gemmc"})
    return Figure(figsize=(9, height), layout="constrained", facecolor="white")


def draw(axes: Any, shape: str, rows: dict[str, Measurement]) -> None:
    m, n, k = map(int, shape.split("x"))
    top, middles = 0.0, []
    for measured in rows.values():
        rates = {name: 2e-9 * m * n * k / measured.seconds[name] for name in LIBRARIES if name in measured.seconds}
        places = [top + position for position in range(len(rates))]
        bars = axes.barh(places, rates.values(), height=0.9, color=[LIBRARIES[name][1] for name in rates])
        axes.bar_label(bars, [f"{measured.speedup:.2f}x", *[""] * (len(rates) - 1)], padding=3, fontweight="bold")
        middles.append(sum(places) / len(places))
        top += len(rates) + 0.8
    axes.set_yticks(middles, [MODES[mode].title for mode in rows])
    axes.set(title=f"{PANELS[shape]} ({shape})", xlabel="billions of operations a second", ylim=(top - 1, -0.8))
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def main() -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", default="docs/speed.svg")
    arguments = parser.parse_args()

    figure = new_figure(4.6)
    for axes, shape in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        draw(
            axes,
            shape,
            {mode: run(MODES[mode], shape, arguments.threads, 7) for mode in progress_bar(ROWS)},
        )
    figure.suptitle(
        f"Speed of a linear layer, and gemmc's lead over the fastest peer: {host().model}, {arguments.threads} threads"
    )
    legend = [Patch(color=colour, label=library) for library, colour in LIBRARIES.values()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
