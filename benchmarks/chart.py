"""Draws the README's chart from the table of linear layers in docs/performance.md, so the two agree. Times nothing.

python -m benchmarks.chart [--output docs/speed.svg]
"""

import argparse

import matplotlib
from matplotlib.figure import Figure

from gemmc.commands.modes import MODES

from .page import PAGE, parts_in

GEMMC_COLOUR = "#d1495b"


def new_figure(height: float) -> Figure:
    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "gemmc"})
    return Figure(figsize=(9, height), layout="constrained", facecolor="white")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="docs/speed.svg")
    output = parser.parse_args().output

    machine, table = parts_in(PAGE.read_text("utf-8"))["compare"].text.strip().split(".\n\n")
    cells = (line.strip("| ").split(" | ") for line in table.splitlines()[2:])
    rows = sorted((float(mean), float(worst), MODES[mode].title) for mode, mean, worst, *_ in cells)
    means, worsts, titles = zip(*rows, strict=True)

    figure = new_figure(3.2)
    axes = figure.subplots()
    bars = axes.barh(titles, means, color=GEMMC_COLOUR, label="mean of nine shapes")
    axes.bar_label(bars, fmt="%.2fx", padding=3, fontweight="bold")
    axes.scatter(worsts, titles, s=18, color="black", zorder=3, label="the worst shape")
    axes.axvline(1, color="black", linestyle=":", label="the fastest peer")
    axes.set_xlabel("speed over the fastest of NumPy, PyTorch, oneDNN, FBGEMM, ONNX Runtime and llama.cpp")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.legend(loc="lower right", frameon=False)
    figure.suptitle(f"gemmc's speed on a linear layer: {machine}")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
