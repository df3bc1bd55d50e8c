"""gemmc beside the fastest peer, over the shapes of real models. Prints a Markdown table for each thread count.

python -m benchmarks.compare [--modes f32 w4a8 ...] [--threads 1 2] [--shapes MxNxK ...]
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace

from tqdm import tqdm

from gemmc.commands.measure import Measurement
from gemmc.host import host

from . import without_cache
from .modes import MODES, run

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


def describe(measured: Measurement) -> str:
    fastest = min(measured.seconds.keys() - {"gemmc"}, key=measured.seconds.__getitem__)
    return f"{measured.speedup:.2f} {fastest}"


def _on_the_same_weights(measured: Measurement) -> float:
    """Leaves out the peers that were given weights widened beforehand, if that leaves any."""
    alike = {name: time for name, time in measured.seconds.items() if not name.endswith(("-f32", "-float"))}
    return (replace(measured, seconds=alike) if len(alike) > 1 else measured).speedup


def table(modes: list[str], shapes: list[str], results: dict[tuple[str, str], Measurement]) -> str:
    means = (statistics.geometric_mean(results[mode, shape].speedup for shape in shapes) for mode in modes)
    alike = (statistics.geometric_mean(_on_the_same_weights(results[mode, each]) for each in shapes) for mode in modes)
    rows = [
        ["M x N x K", *modes],
        ["---"] * (len(modes) + 1),
        *([shape, *(describe(results[mode, shape]) for mode in modes)] for shape in shapes),
        ["**geometric mean**", *(f"**{mean:.2f}**" for mean in means)],
        ["the same, of peers on the same weights", *(f"{mean:.2f}" for mean in alike)],
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(modes: Sequence[str] = tuple(MODES), left_out: Sequence[str] = ()) -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(modes))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    results: dict[int, dict[tuple[str, str], Measurement]] = {threads: {} for threads in arguments.threads}
    for mode, shape in tqdm([(mode, shape) for mode in arguments.modes for shape in arguments.shapes], leave=False):
        for threads, cells in results.items():
            measured = run(MODES[mode], shape, threads, arguments.rounds)
            seconds = {name: time for name, time in measured.seconds.items() if name.partition("-")[0] not in left_out}
            cells[mode, shape] = replace(measured, seconds=seconds)
    print(f"{host().model}. Each cell is the fastest peer's time over gemmc's, and that peer.")
    for threads, cells in results.items():
        print(f"\n{threads} thread{'s' * (threads > 1)}:\n\n{table(arguments.modes, arguments.shapes, cells)}")


if __name__ == "__main__":
    main()
