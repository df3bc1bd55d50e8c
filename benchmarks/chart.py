"""Draws the README's chart from the table of whole models in docs/performance.md, so the two agree. Times nothing.

python -m benchmarks.chart [--output docs/speed.svg]
"""

import argparse

import matplotlib
from matplotlib.figure import Figure

from .page import PAGE, parts_in

GEMMC_COLOUR = "#d1495b"


def new_figure(height: float) -> Figure:
    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "gemmc"})
    return Figure(figsize=(9, height), layout="constrained", facecolor="white")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="docs/speed.svg")
    output = parser.parse_args().output

    machine, table = parts_in(PAGE.read_text("utf-8"))["whole"].text.strip().split(".\n\n")
    titles, ratios, *_, peers = zip(*(line.strip("| ").split(" | ") for line in table.splitlines()[2:]), strict=True)

    figure = new_figure(1 + 0.22 * len(titles))
    axes = figure.subplots()
    colours = [GEMMC_COLOUR if float(ratio) >= 1 else "#8d99ae" for ratio in ratios]
    bars = axes.barh(titles, list(map(float, ratios)), color=colours)
    fastest = (listed.split(", ")[0].rpartition(" ")[0] for listed in peers)
    axes.bar_label(
        bars,
        [f"{ratio}x {name}" for ratio, name in zip(ratios, fastest, strict=True)],
        padding=3,
        bbox={"color": "white", "pad": 0},
    )
    axes.axvline(1, color="black", linestyle=":", zorder=0)
    axes.set_xlabel("speed over the faster of ik_llama.cpp and llama.cpp, or of ONNX Runtime and OpenVINO")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.25, y=0.01)
    axes.invert_yaxis()
    figure.suptitle(f"gemmc's speed on whole models: {machine}")
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
