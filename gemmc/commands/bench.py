"""`gemmc bench`: shapes and models, timed beside the peers."""

import argparse
import json
import os
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from .. import QuantizedWeight, compile, quantize_weight
from ..arrays import Array
from ..dtypes import dtype_name, numpy_dtype
from ..host import host
from ..passes.support.errors import Error, require_count
from ..passes.support.limits import MAX_DIMENSION
from ..targets import resolve_target
from .accuracy import relative_error
from .measure import measure
from .models import distinct_linears
from .problem import Problem, random_array

_BITS: dict[str, int | str] = {"int8": 8, "int4": 4, "fp8": "fp8"}
_INT4_GROUP = 32
_BYTES_AN_ELEMENT = 32  # the float64 reference, and a copy for each contender


@dataclass(frozen=True)
class _Case:
    name: str
    count: int
    rows: Sequence[int]
    n: int
    k: int
    load: Callable[[], tuple[Array, Array | None]]


def bench(arguments: argparse.Namespace) -> int:
    _check_scheme(arguments)
    threads = resolve_target(arguments.target, arguments.threads).threads
    rows = [require_count("--rows", m, MAX_DIMENSION) for m in arguments.rows]
    cases = [case for subject in arguments.subjects for case in _cases(subject, rows)]
    for case in cases:
        _check_memory(max(case.rows), case.n, case.k)

    results = []
    with tqdm(total=sum(len(case.rows) for case in cases), unit="shape", leave=False) as progress:
        for case in cases:
            progress.set_description(case.name)
            for result in _run(case, arguments, threads):
                results.append(result)
                progress.update()
    report = {"cpu": host().model, "target": arguments.target, "threads": threads}
    report |= {"weights": arguments.weights, "activations": arguments.activations, "results": results}
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


def _check_scheme(arguments: argparse.Namespace) -> None:
    if arguments.activations and arguments.weights not in ("int8", "int4"):
        raise Error("--activations needs --weights int8 or int4")
    if arguments.group is not None and not arguments.weights:
        raise Error("--group needs --weights")
    if arguments.group is not None and not 16 <= arguments.group <= MAX_DIMENSION:
        raise Error(f"--group must be from 16 to {MAX_DIMENSION}; K or more gives one scale for each channel")


def _cases(subject: str, rows: Sequence[int]) -> list[_Case]:
    if not re.fullmatch(r"[-0-9.,]*([xX\u00d7*][-0-9.,]*)+|[0-9]+", subject) or os.path.exists(subject):
        return [_Case(each.name, each.count, rows, each.n, each.k, each.load) for each in distinct_linears(subject)]
    found = re.fullmatch(r"([0-9]{1,18})x([0-9]{1,18})x([0-9]{1,18})", subject.lower().replace("\u00d7", "x"))
    if found is None:
        raise Error(f"{subject!r:.60} is not a shape; write it as MxNxK, such as 384x3072x768")
    m, n, k = (require_count(name, int(size), MAX_DIMENSION) for name, size in zip("MNK", found.groups(), strict=True))
    return [_Case("random", 1, [m], n, k, lambda: (random_array((n, k), numpy_dtype("f32"), k**-0.5, seed=1), None))]


def _check_memory(m: int, n: int, k: int) -> None:
    needed, present = (
        (m * k + n * k + m * n) * _BYTES_AN_ELEMENT,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
    )
    if needed > present:
        raise Error(f"checking and timing {m}x{n}x{k} needs about {needed >> 30} GiB; this machine has {present >> 30}")


def _run(case: _Case, arguments: argparse.Namespace, threads: int) -> Iterator[dict[str, Any]]:
    w, bias = case.load()
    dtype = arguments.dtype or dtype_name(w.dtype)
    with np.errstate(over="ignore"):
        w, bias = w.astype(numpy_dtype(dtype), order="C"), None if bias is None else bias.astype(numpy_dtype(dtype))
    group = arguments.group or (_INT4_GROUP if arguments.weights == "int4" else None)
    try:
        weights = quantize_weight(w, _BITS[arguments.weights], group) if arguments.weights else w
    except Error as error:
        raise Error(f"cannot quantize {case.name!r}: {error}") from None
    problems = [Problem(random_array((m, case.k), w.dtype), weights, bias, arguments.activations) for m in case.rows]
    layer = compile(problems[0].graph(), arguments.target, threads)
    for m, problem in zip(case.rows, problems, strict=True):
        measured = measure(layer, problem, threads)
        yield {
            "layer": case.name,
            "count": case.count,
            "m": m,
            "n": case.n,
            "k": case.k,
            "dtype": dtype,
            "error": measured.error,
            "seconds": measured.seconds,
            "gflops": 2e-9 * m * case.n * case.k / measured.seconds["gemmc"],
            "speedup": measured.speedup,
            "wrong_peers": list(measured.left_out),
            **_quantization(problem, w, measured.result),
        }


def _quantization(problem: Problem, original: Array, result: Array) -> dict[str, Any]:
    if not isinstance(problem.w, QuantizedWeight):
        return {}
    return {
        "group": problem.w.group_size,
        "bits": 8 * problem.w.nbytes / original.size,
        "quantization_error": relative_error(result, Problem(problem.x, original, problem.bias).exact()),
    }


def _table(report: dict[str, Any]) -> str:
    results = report["results"]
    contenders = list(
        dict.fromkeys(name for result in results for name in (*result["seconds"], *result["wrong_peers"]))
    )
    quantized = {"bits": "{bits:.2f}", "quant error": "{quantization_error:.2%}"} if report["weights"] else {}
    rows = [["layer", "MxNxK", "dtype", "error", *quantized, *contenders, "GFLOP/s", "speedup"]]
    for result in results:
        times = {name: f"{1e6 * time:.1f}" for name, time in result["seconds"].items()}
        times |= dict.fromkeys(result["wrong_peers"], "wrong")
        name = "".join(c if c.isprintable() else "?" for c in result["layer"])
        rows.append(
            [
                name + (f" and {result['count'] - 1} more" if result["count"] > 1 else ""),
                *("{m}x{n}x{k}".format(**result), result["dtype"], f"{result['error']:.0e}"),
                *(cell.format(**result) for cell in quantized.values()),
                *(times.get(name, "-") for name in contenders),
                *(f"{result['gflops']:.0f}", f"{result['speedup']:.2f}x"),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    scheme = "".join(f", {report[part]} {part}" for part in ("weights", "activations") if report[part])
    return "\n".join(
        [
            f"{report['cpu']}, target {report['target']}, threads {report['threads']}{scheme}; times in microseconds",
            *lines,
            f"Speedup is over each row's fastest peer; its geometric mean is {mean:.2f}x.",
            *(["Quant error is the result's distance from that of the unquantized layer."] if quantized else []),
        ]
    )
