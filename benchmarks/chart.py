"""Times gemmc and its peers, and draws the README's chart.

python -m benchmarks.chart [--threads 2] [--output docs/speed.svg]
"""

import argparse
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from tqdm import tqdm

from gemmc.host import host

from .modes import MODES, run

PANELS = {"1x14336x4096": "One token", "128x4096x4096": "128 tokens"}
ROWS = ("w4a8", "w4", "w8", "int8", "bf16", "f32")
COLOURS = {
    "gemmc": "#d1495b",
    "PyTorch": "#edae49",
    "oneDNN": "#00798c",
    "ONNX Runtime": "#66a182",
    "llama.cpp": "#30638e",
}
LIBRARIES = {
    "gemmc": "gemmc",
    "torch": "PyTorch",
    "onednn": "oneDNN",
    "onnxruntime": "ONNX Runtime",
    "llama.cpp": "llama.cpp",
}


def draw(axes: Any, shape: str, rows: dict[str, dict[str, float]]) -> None:
    m, n, k = map(int, shape.split("x"))
    top, middles = 0.0, []
    for seconds in rows.values():
        rates = {library: 2e-9 * m * n * k / seconds[name] for name, library in LIBRARIES.items() if name in seconds}
        places = [top + position for position in range(len(rates))]
        bars = axes.barh(places, rates.values(), height=0.9, color=[COLOURS[library] for library in rates])
        ours, *theirs = rates.values()
        axes.bar_label(bars, [f"{ours / max(theirs):.2f}x", *[""] * len(theirs)], padding=3, fontweight="bold")
        middles.append(sum(places) / len(places))
        top += len(rates) + 0.8
    axes.set_yticks(middles, [MODES[mode].title for mode in rows])
    axes.set(title=f"{PANELS[shape]} ({shape})", xlabel="billions of operations a second", ylim=(top - 1, -0.8))
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--output", default="docs/speed.svg")
    arguments = parser.parse_args()

    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "gemmc"})
    figure = Figure(figsize=(9, 4.6), layout="constrained", facecolor="white")
    for axes, shape in zip(figure.subplots(1, len(PANELS), sharey=True), PANELS, strict=True):
        draw(
            axes,
            shape,
            {mode: run(MODES[mode], shape, arguments.threads, 7).seconds for mode in tqdm(ROWS, leave=False)},
        )
    figure.suptitle(
        f"Speed of a linear layer, and gemmc's lead over the fastest peer: {host().model}, {arguments.threads} threads"
    )
    legend = [Patch(color=colour, label=library) for library, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
