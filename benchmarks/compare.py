"""gemmc beside the fastest peer, over the shapes of real models. Prints Markdown.

python -m benchmarks.compare [--modes f32 w4a8 ...] [--threads 1 2] [--shapes MxNxK ...] [--summary]

NumPy on widened weights, FBGEMM and ONNX Runtime's weight-only op take f32 activations.
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace

from gemmc.commands.measure import Measurement
from gemmc.commands.modes import MODES, share_of_limit
from gemmc.machine.host import host
from gemmc.process.progress import progress_bar

from . import counted, markdown, without_cache
from .llama import run_beside_llama

SHAPES = (
    "1x2304x768",  # one token, weights in cache
    "1x14336x4096",  # one token, weights in memory
    "4x11008x4096",
    "16x2048x2048",
    "64x5632x2048",
    "197x768x3072",  # a vision transformer's patches
    "512x1024x1024",
    "1024x1536x576",
    "50x1000x1283",  # nothing divides
)


_MANY_ROWS = 197
_ONE_TOKEN = SHAPES[1]
_LEVEL = 0.98  # a smaller loss is within what two runs differ by

Results = dict[tuple[str, str], Measurement]  # by mode and shape


def _fastest(measured: Measurement) -> str:
    return min(measured.seconds.keys() - {"gemmc"}, key=measured.seconds.__getitem__)


def _describe(measured: Measurement) -> str:
    return f"{measured.speedup:.2f} {_fastest(measured)}"


def _on_the_same_weights(measured: Measurement) -> float:
    """Leaves out the peers that were given weights widened beforehand, if that leaves any."""
    alike = {name: time for name, time in measured.seconds.items() if not name.endswith(("-f32", "-float"))}
    return (replace(measured, seconds=alike) if len(alike) > 1 else measured).speedup


def _regimes(shapes: list[str]) -> dict[str, list[str]]:
    """The shapes that arithmetic should bound, and those that memory should, where there are any."""
    regimes = {
        f"from {_MANY_ROWS} rows": [shape for shape in shapes if int(shape.partition("x")[0]) >= _MANY_ROWS],
        "one token from memory": [shape for shape in shapes if shape == _ONE_TOKEN],
    }
    return {title: some for title, some in regimes.items() if some}


def _share(results: Results, mode: str, shapes: list[str]) -> str:
    return f"{statistics.geometric_mean(share_of_limit(results[mode, shape]) for shape in shapes):.0%}"


def table(modes: list[str], shapes: list[str], results: Results) -> str:
    means = (statistics.geometric_mean(results[mode, shape].speedup for shape in shapes) for mode in modes)
    alike = (statistics.geometric_mean(_on_the_same_weights(results[mode, each]) for each in shapes) for mode in modes)
    rows = [
        *([shape, *(_describe(results[mode, shape]) for mode in modes)] for shape in shapes),
        ["**geometric mean**", *(f"**{mean:.2f}**" for mean in means)],
        ["the same, of peers on the same weights", *(f"{mean:.2f}" for mean in alike)],
    ]
    for title, some in _regimes(shapes).items():
        rows.append([f"share of the limit, {title}", *(_share(results, mode, some) for mode in modes)])
    return markdown(["M x N x K", *modes], rows)


def summary(modes: list[str], shapes: list[str], results: Results) -> str:
    """A row for each mode, with its mean and its worst shape."""
    regimes = _regimes(shapes)

    def row(mode: str) -> list[str]:
        speedups = {shape: results[mode, shape].speedup for shape in shapes}
        mean, worst = statistics.geometric_mean(speedups.values()), min(speedups, key=speedups.__getitem__)
        cells = [mode, f"{mean:.2f}", f"{speedups[worst]:.2f}", f"{worst}, {_fastest(results[mode, worst])}"]
        return [*cells, *(_share(results, mode, some) for some in regimes.values())]

    header = ["Mode", "Mean", "Worst", "Where, and against", *(f"Share of limit, {title}" for title in regimes)]
    return markdown(header, map(row, modes))


def losses(results: dict[int, Results]) -> str:
    lost = [(cell, key, threads) for threads, cells in results.items() for key, cell in cells.items()]
    rows = [
        [*key, str(threads), _describe(cell), f"{share_of_limit(cell):.0%}"]
        for cell, key, threads in sorted(lost, key=lambda each: each[0].speedup)
        if cell.speedup < _LEVEL
    ]
    header = ["Mode", "M x N x K", "Threads", "Ratio, and the peer", "Share of the limit"]
    return markdown(header, rows) if rows else "There are none."


def main(modes: Sequence[str] = tuple(MODES), left_out: Sequence[str] = ()) -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(modes))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--summary", action="store_true", help="one row for each mode, as on the page")
    arguments = parser.parse_args()

    results: dict[int, Results] = {threads: {} for threads in arguments.threads}
    for mode, shape in progress_bar([(mode, shape) for mode in arguments.modes for shape in arguments.shapes]):
        for threads, cells in results.items():
            measured = run_beside_llama(MODES[mode], shape, threads, arguments.rounds)
            seconds = {name: time for name, time in measured.seconds.items() if name.partition("-")[0] not in left_out}
            cells[mode, shape] = replace(measured, seconds=seconds)
    if arguments.summary:
        for threads, cells in results.items():
            print(f"{host().model}, {counted(threads)}.\n\n{summary(arguments.modes, arguments.shapes, cells)}\n")
        return
    print(f"{host().model}. Each cell is the fastest peer's time over gemmc's, and that peer.")
    for threads, cells in results.items():
        print(f"\n### {counted(threads)}\n\n{table(arguments.modes, arguments.shapes, cells)}")
    print(f"\n### The rows where gemmc loses\n\nThose under {_LEVEL}.\n\n{losses(results)}")


if __name__ == "__main__":
    main()
