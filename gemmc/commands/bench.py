"""`gemmc bench`: shapes and models, timed beside the peers."""

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from .. import QuantizedWeight, compile
from ..accuracy import relative_error
from ..arrays import Array
from ..dtypes import dtype_name
from ..host import host
from ..passes.support.errors import require_count
from ..passes.support.limits import MAX_DIMENSION
from ..tables import aligned
from ..targets import resolve_target
from .measure import measure
from .problem import Problem, random_array
from .subjects import Case, cases_of


def bench(arguments: argparse.Namespace) -> int:
    threads = resolve_target(arguments.target, arguments.threads).threads
    rows = [require_count("--rows", m, MAX_DIMENSION) for m in arguments.rows]
    cases = [(case, [case.m] if case.m else rows) for case in cases_of(arguments, rows)]

    results = []
    with tqdm(total=sum(len(sizes) for _, sizes in cases), unit="shape", leave=False) as progress:
        for case, sizes in cases:
            progress.set_description(case.name)
            for result in _run(case, sizes, arguments, threads):
                results.append(result)
                progress.update()
    report = {"cpu": host().model, "target": arguments.target, "threads": threads}
    report |= {"weights": arguments.weights, "activations": arguments.activations, "results": results}
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


def _run(case: Case, rows: Sequence[int], arguments: argparse.Namespace, threads: int) -> Iterator[dict[str, Any]]:
    w, weights, bias = case.in_scheme(arguments)
    problems = [Problem(random_array((m, case.k), w.dtype), weights, bias, arguments.activations) for m in rows]
    layer = compile(problems[0].graph(), arguments.target, threads)
    for m, problem in zip(rows, problems, strict=True):
        measured = measure(layer, problem, threads)
        yield {
            "layer": case.name,
            "count": case.count,
            "m": m,
            "n": case.n,
            "k": case.k,
            "dtype": dtype_name(w.dtype),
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
        rows.append(
            [
                result["layer"] + (f" and {result['count'] - 1} more" if result["count"] > 1 else ""),
                *("{m}x{n}x{k}".format(**result), result["dtype"], f"{result['error']:.0e}"),
                *(cell.format(**result) for cell in quantized.values()),
                *(times.get(name, "-") for name in contenders),
                *(f"{result['gflops']:.0f}", f"{result['speedup']:.2f}x"),
            ]
        )
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    scheme = "".join(f", {report[part]} {part}" for part in ("weights", "activations") if report[part])
    return "\n".join(
        [
            f"{report['cpu']}, target {report['target']}, threads {report['threads']}{scheme}; times in microseconds",
            *aligned(rows, "<".ljust(len(rows[0]), ">")),
            f"Speedup is over each row's fastest peer; its geometric mean is {mean:.2f}x.",
            *(["Quant error is the result's distance from that of the unquantized layer."] if quantized else []),
        ]
    )
