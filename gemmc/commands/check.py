"""`gemmc check`: every scheme and op on the hardware at hand, against the reference, and then the speed."""

import argparse
import platform
from functools import partial
from typing import Any

from .. import compile, reference
from ..arrays.accuracy import TOLERANCES, relative_error
from ..arrays.dtypes import dtype_name
from ..machine.targets import is_gpu, resolve_target, why_not_runnable
from ..passes.core.errors import Error, InternalError
from .check_cases import ROWS, Case, cases
from .info import describe_machine
from .modes import MODES, run, share_of_limit

_SHAPES = "1x14336x4096", "16x4096x4096", "256x4096x4096"
_ROUNDS = 3

say = partial(print, flush=True)


def check(arguments: argparse.Namespace) -> int:
    """Prints each line as it goes, so that a crash leaves the report so far, with the case's name last."""
    target, threads, dtype = arguments.target, arguments.threads, "f32"
    if is_gpu(target):
        from .check_gpu import device_of, time_gpu

        device, dtype = device_of(target, threads)
    elif refusal := why_not_runnable(resolve_target(target, threads)):
        raise Error(refusal)
    chosen = [case for case in cases(dtype) if arguments.only in case.name]
    if not chosen:
        raise Error(
            f"no case has {arguments.only!r:.60} in its name; they are {', '.join(c.name for c in cases(dtype))}"
        )
    say(describe_machine(), f"{'system':14}{platform.platform()}, Python {platform.python_version()}", sep="\n")
    say(f"{'checked':14}{target}" + (f" on {device}" if is_gpu(target) else ""))
    say(f"\nRelative errors from the reference, the worst of M = {', '.join(map(str, ROWS))}:")
    failed = [case.name for case in chosen if not _is_right(case, target, threads)]
    if not arguments.no_speed:
        failed += time_gpu(target) if is_gpu(target) else _time_cpu(target, resolve_target(target, threads).threads)
    say(f"\n{len(failed)} FAILED: {'; '.join(failed)}" if failed else "\nNothing failed.")
    return int(bool(failed))


def _is_right(case: Case, target: str, threads: int | None) -> bool:
    say(f"  {case.name:28}", end="")
    layer = None
    try:
        graph, inputs_for = case.build()
        layer, shares = compile(graph, target, threads), []
        for rows in ROWS:
            results = layer(*inputs_for(rows)), reference(graph, *inputs_for(rows))
            for got, wanted in zip(*map(_outputs, results), strict=True):
                error = relative_error(got, wanted)
                shares.append((error / TOLERANCES[dtype_name(wanted.dtype)], error))
    except Error as fault:
        is_refusal = is_gpu(target) and layer is None and not isinstance(fault, InternalError)
        say("not for this target:" if is_refusal else "FAILED:", str(fault).partition("\n")[0])
        return is_refusal
    share, error = max(shares)
    explained = (line.split() for line in layer.explain().splitlines())
    used = dict.fromkeys(words[1].rstrip(",:") for words in explained if words[0] in ("instruction", "instance"))
    say(f"{error:7.0e}  {'ok' if share <= 1 else 'FAILED':8}{next(iter(used), '')}".rstrip())
    return share <= 1


def _outputs(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _time_cpu(target: str, threads: int) -> list[str]:
    """Returns the rows whose numbers were wrong."""
    say(f"\nSpeed on {threads} threads. A ratio is the other's time over gemmc's.")
    say(f"  {'mode':6}{'MxNxK':>14}{'µs':>10}  {'share of the limit':20}{'one thread':12}fastest peer")
    failed = []
    for name, mode in MODES.items():
        for shape in _SHAPES:
            say(f"  {name:6}{shape:>14}", end="")
            try:
                measured = run(mode, shape, threads, _ROUNDS, target=target, alone=threads > 1)
            except Error as fault:
                say("  FAILED:", fault)
                failed.append(f"{name} {shape}")
                continue
            (_, ours), *peers = measured.seconds.items()
            bound, (peer, _) = max(measured.probes, key=measured.probes.__getitem__), min(peers, key=lambda p: p[1])
            limit, scaling = f"{share_of_limit(measured):4.0%} of {bound}", (measured.alone or ours) / ours
            say(f"{1e6 * ours:10.1f}  {limit:20}{scaling:<12.2f}{measured.speedup:.2f} {peer}")
    return failed
