"""gemmc beside the fastest installed peer, over the shapes of real models. Prints a Markdown table.

python -m benchmarks.compare [--dtypes f32 bf16 f16] [--threads 1 2] [--shapes MxNxK ...]
"""

import argparse
import itertools
import statistics

from tqdm import tqdm

from gemmc.commands.measure import Measurement, compile_linear, measure, random_array
from gemmc.commands.peers import Problem
from gemmc.dtypes import DTYPES, numpy_dtype
from gemmc.host import host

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


def run(shape: str, column: tuple[str, int], rounds: int) -> Measurement:
    dtype, threads = column
    m, n, k = map(int, shape.split("x"))
    w = random_array((n, k), numpy_dtype(dtype), k**-0.5, seed=1)
    problem = Problem(random_array((m, k), w.dtype), w, None)
    return measure(compile_linear(w, None, "host", threads), problem, threads, rounds)


def describe(measured: Measurement) -> str:
    fastest = min(measured.seconds.keys() - {"gemmc"}, key=measured.seconds.__getitem__)
    return f"{measured.speedup:.2f} {fastest}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    columns = list(itertools.product(arguments.dtypes, arguments.threads))
    cells = list(itertools.product(arguments.shapes, columns))
    results = {(shape, column): run(shape, column, arguments.rounds) for shape, column in tqdm(cells, leave=False)}
    means = (statistics.geometric_mean(results[shape, c].speedup for shape in arguments.shapes) for c in columns)
    rows = [
        ["M x N x K", *(f"{dtype}, {threads} thread{'s' * (threads > 1)}" for dtype, threads in columns)],
        ["---"] * (len(columns) + 1),
        *([shape, *(describe(results[shape, column]) for column in columns)] for shape in arguments.shapes),
        ["**geometric mean**", *(f"**{mean:.2f}**" for mean in means)],
    ]
    print(f"{host().model}. Each cell is the fastest peer's time over gemmc's, and that peer.\n")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
