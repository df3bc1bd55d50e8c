"""What `tune=True` gains over the default, timed afresh and through the layers' own calls.

python -m benchmarks.tuning [--modes f32 w4a8 ...] [--threads 1 2] [--seconds 30]
"""

import argparse
import itertools
import pickle
import statistics
import time
from collections.abc import Iterator

import gemmc
from gemmc.arrays.conversion import Array, aligned_empty
from gemmc.commands.modes import MODES, Mode, problem_for
from gemmc.machine.host import host

from . import counted, markdown, without_cache

# The values of M for each N x K.
SHAPES = {
    "28672x4096": (1,),
    "1536x576": (1,),
    "4096x4096": (8, 32, 256),
    "3072x768": (384,),
    "768x3072": (384,),
    "1536x384": (16, 128),
    "112x512": (8, 24),
    "1008x1120": (77,),
}
_COPIES, _ROUNDS, _BURST_SECONDS = 5, 15, 0.005


def _median_call(layer: gemmc.Layer, x: Array, y: Array) -> float:
    layer(x, out=y)
    stamps = [time.perf_counter()]
    while len(stamps) < 3 or stamps[-1] - stamps[0] < _BURST_SECONDS:
        layer(x, out=y)
        stamps.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(stamps))


def gains(mode: Mode, weights: str, threads: int, tune: bool | float) -> Iterator[tuple[str, float, bool]]:
    """For each M, the default's time over the tuned layer's, and whether the two have the same code."""
    graph = problem_for(mode, f"1x{weights}").graph()
    pair = gemmc.compile(graph, threads=threads), gemmc.compile(graph, threads=threads, tune=tune)
    is_default, pickled = pair[0].asm() == pair[1].asm(), pickle.dumps(pair)
    inputs = {m: problem_for(mode, f"{m}x{weights}").x for m in SHAPES[weights]}
    ratios: dict[int, list[float]] = {m: [] for m in inputs}
    for _ in range(_COPIES):  # where the weights lie is worth a few percent, so each layer gets several places
        pair = pickle.loads(pickled)
        for m, x in inputs.items():
            y = aligned_empty((like := pair[0](x)).shape, like.dtype)
            for turn in range(_ROUNDS):
                times = {layer: _median_call(layer, x, y) for layer in pair[:: -1 if turn % 2 else 1]}
                ratios[m].append(times[pair[0]] / times[pair[1]])
    return ((f"{m}x{weights}", statistics.median(each), is_default) for m, each in ratios.items())


def main() -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["f32", "w4a8"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, help="for each layer (default: as tune=True)")
    arguments = parser.parse_args()
    columns = {
        f"{mode}, {counted(threads)}": [
            cell for weights in SHAPES for cell in gains(MODES[mode], weights, threads, arguments.seconds or True)
        ]
        for mode in arguments.modes
        for threads in arguments.threads
    }
    means = (statistics.geometric_mean(gain for _, gain, _ in cells) for cells in columns.values())
    rows = [
        *(
            [cells[0][0], *(f"{gain:.2f}" + " =" * is_default for _, gain, is_default in cells)]
            for cells in zip(*columns.values(), strict=True)
        ),
        ["**geometric mean**", *(f"**{mean:.2f}**" for mean in means)],
    ]
    print(f"{host().model}. The default's time over the tuned layer's; = where their code is the same.\n")
    print(markdown(["M x N x K", *columns], rows))


if __name__ == "__main__":
    main()
