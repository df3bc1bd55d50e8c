"""Each mode over M, beside its peers and the machine's limit. Draws the plot, and prints Markdown that shows it.

python -m benchmarks.sweep [--threads 2] [--weights 4096x4096] [--output docs/sweep.svg]
"""

import argparse
import math
from pathlib import Path
from typing import Any

from gemmc.commands.measure import Measurement
from gemmc.commands.modes import MODES
from gemmc.machine.host import host
from gemmc.process.progress import progress_bar

from . import counted, without_cache
from .chart import GEMMC_COLOUR, new_figure
from .llama import run_beside_llama

ROWS = (1, 2, 4, 8, 16, 32, 64, 256)
_COLUMNS = 3
LIBRARIES = {
    "gemmc": ("gemmc", GEMMC_COLOUR),
    "numpy": ("NumPy", "#a0a0a0"),
    "torch": ("PyTorch", "#edae49"),
    "onednn": ("oneDNN", "#00798c"),
    "fbgemm": ("FBGEMM", "#9b5de5"),
    "onnxruntime": ("ONNX Runtime", "#66a182"),
    "llama.cpp": ("llama.cpp", "#30638e"),
}


def draw(axes: Any, title: str, weights: int, points: dict[int, Measurement]) -> None:
    def plot(seconds: dict[int, float], **style: Any) -> None:
        axes.plot(list(seconds), [2e-9 * m * weights / time for m, time in seconds.items()], **style)

    plot({m: max(each.probes.values()) for m, each in points.items()}, color="black", linestyle=":", label="the limit")
    for name in sorted({name for each in points.values() for name in each.seconds}, key="gemmc".__eq__):
        library, _, variant = name.partition("-")
        label, colour = LIBRARIES[library]
        times = {m: each.seconds[name] for m, each in points.items() if name in each.seconds}
        line = "--" if variant in ("f32", "float") else "-"
        plot(times, color=colour, linestyle=line, linewidth=2.2 if name == "gemmc" else 1.2, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(points), map(str, points))
    axes.set(title=title, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--weights", default="4096x4096", help="N x K")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--output", type=Path, default="docs/sweep.svg")
    arguments = parser.parse_args()

    figure, weights = new_figure(8), math.prod(map(int, arguments.weights.split("x")))
    panels = figure.subplots(-(-len(MODES) // _COLUMNS), _COLUMNS).flat
    for axes, mode in zip(panels, progress_bar(MODES.values()), strict=False):
        points = {
            m: run_beside_llama(mode, f"{m}x{arguments.weights}", arguments.threads, arguments.rounds) for m in ROWS
        }
        draw(axes, mode.title, weights, points)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.supylabel("billions of operations a second")
    figure.suptitle(f"Speed over M, with {arguments.weights} weights: {host().model}, {counted(arguments.threads)}")
    figure.savefig(arguments.output, metadata={"Date": None})
    print(f"![Each mode's speed over M on {host().model}, with its peers and the limit]({arguments.output.name})")


if __name__ == "__main__":
    main()
