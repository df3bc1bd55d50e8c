"""gemmc beside the fastest peer, over the shapes of real models. Prints Markdown.

python -m benchmarks.compare [--modes f32 w4a8 ...] [--threads 1 2] [--shapes MxNxK ...]
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace

from gemmc.commands.measure import Measurement
from gemmc.machine.host import host
from gemmc.process.progress import progress_bar

from . import counted, markdown, without_cache
from .modes import MODES, run, share_of_limit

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


def table(modes: list[str], shapes: list[str], results: Results) -> str:
    means = (statistics.geometric_mean(results[mode, shape].speedup for shape in shapes) for mode in modes)
    alike = (statistics.geometric_mean(_on_the_same_weights(results[mode, each]) for each in shapes) for mode in modes)
    rows = [
        *([shape, *(_describe(results[mode, shape]) for mode in modes)] for shape in shapes),
        ["**geometric mean**", *(f"**{mean:.2f}**" for mean in means)],
        ["the same, of peers on the same weights", *(f"{mean:.2f}" for mean in alike)],
    ]
    large = [shape for shape in shapes if int(shape.partition("x")[0]) >= _MANY_ROWS]
    for title, some in {f"from {_MANY_ROWS} rows": large, "one token from memory": {_ONE_TOKEN} & {*shapes}}.items():
        if some:
            shares = (statistics.geometric_mean(share_of_limit(results[mode, each]) for each in some) for mode in modes)
            rows.append([f"share of the limit, {title}", *(f"{share:.0%}" for share in shares)])
    return markdown(["M x N x K", *modes], rows)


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
    arguments = parser.parse_args()

    results: dict[int, Results] = {threads: {} for threads in arguments.threads}
    for mode, shape in progress_bar([(mode, shape) for mode in arguments.modes for shape in arguments.shapes]):
        for threads, cells in results.items():
            measured = run(MODES[mode], shape, threads, arguments.rounds)
            seconds = {name: time for name, time in measured.seconds.items() if name.partition("-")[0] not in left_out}
            cells[mode, shape] = replace(measured, seconds=seconds)
    print(f"{host().model}. Each cell is the fastest peer's time over gemmc's, and that peer.")
    for threads, cells in results.items():
        print(f"\n### {counted(threads)}\n\n{table(arguments.modes, arguments.shapes, cells)}")
    print(f"\n### The rows where gemmc loses\n\nThose under {_LEVEL}.\n\n{losses(results)}")


if __name__ == "__main__":
    main()
