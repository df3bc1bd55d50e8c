"""`gemmc bench`: shapes and models, timed beside the peers."""

import argparse
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from .. import QuantizedWeight, compile
from ..arrays.accuracy import relative_error
from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name
from ..machine.host import host
from ..machine.targets import resolve_target
from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from ..process.progress import progress_bar
from ..process.tables import aligned
from .measure import measure
from .subjects import Case, cases_of
from .text_loss import losses_on_text, table_of_losses
from .timed_linear import TimedLinear, random_array
from .whole_models import table_of, timed_model, whole_graphs

# The columns that only quantized layers have: each one's key and format.
_QUANTIZED = {"weights": ("weights", ""), "bits": ("bits", ".2f"), "quant error": ("quantization_error", ".2%")}


def bench(arguments: argparse.Namespace) -> int:
    threads = resolve_target(arguments.target, arguments.threads).threads
    rows = [require_count("--rows", m, MAX_DIMENSION) for m in arguments.rows]
    if not (graphs := whole_graphs(arguments)) and arguments.sizes:
        raise Error("--sizes is for a whole ONNX model")
    models = [timed_model(path, graph, arguments, threads) for path, graph in graphs.items()]
    cases = [(case, [case.m] if case.m else rows) for case in cases_of(arguments, rows, graphs)]
    losses = losses_on_text(arguments, threads)

    results = []
    with progress_bar(total=sum(len(sizes) for _, sizes in cases), unit="shape") as progress:
        for case, sizes in cases:
            progress.set_description(case.name)
            for result in _run(case, sizes, arguments, threads):
                results.append(result)
                progress.update()
    report = {"cpu": host().model, "target": arguments.target, "threads": threads}
    report |= {"weights": arguments.weights, "activations": arguments.activations, "results": results}
    report |= {"models": models} if models else {}
    report |= {"losses": losses} if losses else {}
    print(json.dumps(report, indent=2) if arguments.json else _text(report))
    return 0


def _run(case: Case, rows: Sequence[int], arguments: argparse.Namespace, threads: int) -> Iterator[dict[str, Any]]:
    empty, floats = case.in_scheme(arguments)
    problems = [empty._replace(x=random_array((m, case.k), empty.x.dtype)) for m in rows]
    layer = compile(problems[0].graph(), arguments.target, threads)
    for m, problem in zip(rows, problems, strict=True):
        measured = measure(layer, problem, threads)
        yield {
            "layer": case.name,
            "count": case.count,
            "m": m,
            "n": case.n,
            "k": case.k,
            "dtype": dtype_name(problem.x.dtype),
            "error": measured.error,
            "seconds": measured.seconds,
            "gflops": 2e-9 * m * case.n * case.k / measured.seconds["gemmc"],
            "speedup": measured.speedup,
            "wrong_peers": list(measured.left_out),
            **_quantization(problem, case.stored_as or arguments.weights, floats, measured.result),
        }


def _quantization(problem: TimedLinear, kind: str, floats: Array | None, result: Array) -> dict[str, Any]:
    if not isinstance(problem.w, QuantizedWeight):
        return {}
    found = {"weights": kind, "group": problem.w.group_size, "bits": 8 * problem.w.nbytes / math.prod(problem.w.shape)}
    if floats is not None:
        found["quantization_error"] = relative_error(result, TimedLinear(problem.x, floats, problem.bias).exact())
    return found


def _text(report: dict[str, Any]) -> str:
    scheme = "".join(f", {report[part]} {part}" for part in ("weights", "activations") if report[part])
    title = f"{report['cpu']}, target {report['target']}, threads {report['threads']}{scheme}; times in microseconds"
    tables = {"results": _table, "models": table_of, "losses": table_of_losses}
    return "\n".join(
        [title, *(line for key, table in tables.items() if report.get(key) for line in table(report[key]))]
    )


def _table(results: list[dict[str, Any]]) -> list[str]:
    contenders = list(
        dict.fromkeys(name for result in results for name in (*result["seconds"], *result["wrong_peers"]))
    )
    quantized = {title: column for title, column in _QUANTIZED.items() if any(column[0] in each for each in results)}
    rows = [["layer", "MxNxK", "dtype", "error", *quantized, *contenders, "GFLOP/s", "speedup"]]
    for result in results:
        times = {name: f"{1e6 * time:.1f}" for name, time in result["seconds"].items()}
        times |= dict.fromkeys(result["wrong_peers"], "wrong")
        rows.append(
            [
                result["layer"] + (f" and {result['count'] - 1} more" if result["count"] > 1 else ""),
                *("{m}x{n}x{k}".format(**result), result["dtype"], f"{result['error']:.0e}"),
                *(format(result[key], style) if key in result else "-" for key, style in quantized.values()),
                *(times.get(name, "-") for name in contenders),
                *(f"{result['gflops']:.0f}", f"{result['speedup']:.2f}x"),
            ]
        )
    mean = statistics.geometric_mean(result["speedup"] for result in results)
    return [
        *aligned(rows, "<".ljust(len(rows[0]), ">")),
        f"Speedup is over each row's fastest peer; its geometric mean is {mean:.2f}x.",
        *["Quant error is the result's distance from that of the unquantized layer."] * ("quant error" in quantized),
    ]
