"""One LSTM layer in f32, beside oneDNN with prepacked weights and `nn.LSTM`.

python -m benchmarks.lstm [--threads 1 2]
"""

import argparse
import itertools
from functools import partial
from typing import Any

import torch

import gemmc
from gemmc import ops
from gemmc.arrays.accuracy import TOLERANCES, relative_error
from gemmc.arrays.conversion import as_array
from gemmc.commands.measure import race
from gemmc.commands.timed_linear import TimedCall
from gemmc.machine.host import host

from . import counted, markdown, without_cache

STEPS, WIDTH, BATCHES = 50, 512, (1, 32)
_LSTM = 2  # oneDNN's number for that kind of cell


def measure(batch: int, threads: int, rounds: int) -> list[float]:
    """gemmc's seconds, then each peer's. All allocate their results."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    module, x = torch.nn.LSTM(WIDTH, WIDTH), torch.randn(STEPS, batch, WIDTH)
    h0, c0 = torch.randn(2, batch, WIDTH)
    w_ih, w_hh, *biases = (each.detach() for each in module.parameters())
    graph = gemmc.Graph()
    given = graph.input("x", ("T", "B", WIDTH)), graph.input("h0", ("B", WIDTH)), graph.input("c0", ("B", WIDTH))
    graph.output(*ops.lstm(*given, w_ih, w_hh, biases[0] + biases[1]))
    inputs = [each.clone().numpy() for each in (x, h0, c0)]
    packed = torch.ops.mkldnn._reorder_mkldnn_rnn_layer_weight(w_ih, w_hh, WIDTH, False, True, False, list(x.shape))
    settings: tuple[Any, ...] = False, [], _LSTM, WIDTH, 1, True, False, False, False
    runs: dict[str, TimedCall] = {
        "gemmc": partial(gemmc.compile(graph, threads=threads), *inputs),
        "oneDNN": partial(torch.ops.aten.mkldnn_rnn_layer.default, x, *packed, *biases, h0, c0, *settings),
        "nn.LSTM": partial(module, x, (h0[None], c0[None])),
    }
    exact = gemmc.reference(graph, *inputs)[0]
    for name, run in runs.items():
        if not (error := relative_error(as_array(run()[0], name), exact)) <= TOLERANCES["f32"]:
            raise SystemExit(f"{name} is wrong, with a relative error of {error:.1e}")
    return list(race(runs, rounds).values())


def main() -> None:
    without_cache()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    arguments, rows = parser.parse_args(), []
    with torch.no_grad():
        for threads, batch in itertools.product(arguments.threads, BATCHES):
            ours, *theirs = measure(batch, threads, arguments.rounds)
            rows.append(
                [f"batch {batch}, {counted(threads)}", f"{1e3 * ours:.2f}", *(f"{t / ours:.2f}" for t in theirs)]
            )
    print(f"{host().model}. Under each peer is its time over gemmc's.\n")
    print(markdown([f"{STEPS} steps, {WIDTH} wide", "gemmc, ms", "oneDNN, prepacked", "`nn.LSTM`"], rows))


if __name__ == "__main__":
    main()
