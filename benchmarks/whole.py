"""Whole models beside ik_llama.cpp, llama.cpp, ONNX Runtime and OpenVINO. Prints Markdown.

    LLAMA_BIN=... IK_LLAMA_BIN=... python -m benchmarks.whole [--threads 2] [--only TEXT]

The variables name the folders that hold the two `llama-bench`, each built for this CPU. `decoders.py` and
`encoders.py` say how each side is run.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from gemmc.machine.host import host

from . import counted, decoders, encoders, markdown


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.4g}'):g}"


def row(title: str, seconds: dict[str, float]) -> list[str]:
    """gemmc counts with the slower of its routes, and the peers with the fastest of them."""
    ours = max(time for name, time in seconds.items() if name.startswith("gemmc"))
    peers = sorted((time, name) for name, time in seconds.items() if not name.startswith(("gemmc", decoders.FLOOR)))
    listed = ", ".join(f"{name} {_milliseconds(time)}" for time, name in peers)
    most = f"{peers[0][0] / seconds[decoders.FLOOR]:.2f}" if decoders.FLOOR in seconds else ""
    return [title, f"{peers[0][0] / ours:.2f}", most, _milliseconds(ours), listed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="the models with this text in their name")
    arguments, rows = parser.parse_args(), []
    models = {name: time for name, time in (decoders.MODELS | encoders.MODELS).items() if arguments.only in name}
    if models.keys() & decoders.MODELS and not all(map(os.environ.get, decoders.PEERS.values())):
        parser.error(f"set {' and '.join(decoders.PEERS.values())}")
    torch.set_num_threads(arguments.threads)
    for name, time in models.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            timed = time(Path(folder), arguments.threads, arguments.rounds)
            rows += [row(f"{name}, {work}", seconds) for work, seconds in timed.items()]
    print(f"{host().model}, {counted(arguments.threads)}.\n")
    print(markdown(["Work", "Ratio", "At most", "gemmc, ms", "Peers, ms"], rows))


if __name__ == "__main__":
    main()
