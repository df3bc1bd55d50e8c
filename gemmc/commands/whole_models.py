"""An ONNX file as a whole: its graph in the scheme that a command asks for, and its time beside ONNX Runtime's."""

import argparse
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from .. import Graph, compile, from_onnx
from ..arrays.accuracy import relative_error
from ..arrays.conversion import Array
from ..arrays.dtypes import FLOATS, numpy_dtype
from ..passes.core.errors import Error, InternalError
from ..passes.core.sizes import sources
from ..process.tables import aligned
from ..runtime.arguments import concrete_shape
from .measure import race
from .timed_linear import TimedCall, random_array

_BATCH, _LENGTH, _SIDE = 1, 128, 224  # for a dynamic size: on a first axis, on another, and on an image's


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def graph_of(path: str, arguments: argparse.Namespace) -> Graph:
    return from_onnx(path, arguments.weights, arguments.activations, arguments.group)


def whole_graphs(arguments: argparse.Namespace) -> dict[str, Graph]:
    """Returns the graphs of the subjects that are ONNX files. Of one that is refused, only the layers can be timed."""
    graphs = {}
    for path in filter(is_onnx, () if arguments.dtype else arguments.subjects):
        try:
            graphs[path] = graph_of(path, arguments)
        except InternalError:
            raise
        except Error as error:
            print(f"gemmc: note: only the linear layers are taken, since {error}", file=sys.stderr)
    return graphs


def timed_model(path: str, graph: Graph, arguments: argparse.Namespace, threads: int) -> dict[str, Any]:
    shapes = [value.shape for value in graph._inputs.values()]
    sizes = {
        name: _BATCH if not axis else _SIDE if len(shapes[at]) == 4 and shapes[at][1] == 3 else _LENGTH
        for name, (at, axis, _) in sources(shapes).items()
    }
    for name in (name for name in arguments.sizes if name not in sizes):
        raise Error(f"{path} has no size {name!r:.60}; its dynamic sizes are: {', '.join(sizes) or 'none'}")
    sizes |= arguments.sizes
    feed = {name: _sample(concrete_shape(value.shape, sizes), value.dtype) for name, value in graph._inputs.items()}
    runs: dict[str, TimedCall] = {"gemmc": partial(compile(graph, arguments.target, threads), **feed)}
    error = None
    if find_spec("onnxruntime"):
        runs["onnxruntime"] = _onnxruntime(path, feed, threads)
        ours = results if isinstance(results := runs["gemmc"](), tuple) else [results]
        error = max(map(relative_error, ours, runs["onnxruntime"]()))
    seconds = race(runs, rounds=5)
    speedup = seconds["onnxruntime"] / seconds["gemmc"] if error is not None else None
    return {"model": path, "sizes": sizes, "error": error, "seconds": seconds, "speedup": speedup}


def table_of(models: list[dict[str, Any]]) -> list[str]:
    rows = [["whole model", "sizes", "error", "gemmc", "onnxruntime", "speedup"]]
    for each in models:
        sizes = ", ".join(f"{name}={size}" for name, size in each["sizes"].items()) or "static"
        ours, *theirs = (f"{1e6 * time:.1f}" for time in each["seconds"].values())
        compared = (
            (f"{each['error']:.0e}", ours, *theirs, f"{each['speedup']:.2f}x") if theirs else ("-", ours, "-", "-")
        )
        rows.append([each["model"], sizes, *compared])
    return [
        *aligned(rows, "<<>>>>"),
        "A whole model's error is its distance from ONNX Runtime's result, if that is installed.",
    ]


def _sample(shape: tuple[int, ...], dtype: str) -> Array:
    """Integers are ones, which suit ids, masks and positions alike."""
    return random_array(shape, numpy_dtype(dtype)) if dtype in FLOATS else np.ones(shape, numpy_dtype(dtype))


def _onnxruntime(path: str, feed: dict[str, Array], threads: int) -> TimedCall:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    try:
        run = partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, feed)
        run()
    except Exception as error:  # its own have no common base
        raise Error(f"ONNX Runtime cannot run {path}: {error!s:.400}") from None
    return run
