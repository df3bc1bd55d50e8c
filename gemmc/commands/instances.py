"""`gemmc instances`: the kernels that a GPU target has for a GEMM, and why it refuses the rest."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator

from ..gpu.opening import as_present
from ..passes.core.errors import Error
from ..passes.core.sizes import check_shape
from ..passes.gpu.machine.catalogue import catalogue
from ..passes.gpu.machine.costs import cycles, ranked
from ..passes.gpu.machine.instances import Instance, Workload, alignment
from ..passes.gpu.machine.machines import GPUS, KIB, Gpu
from ..passes.gpu.machine.objections import Objection, objection, registers

_CODES = {"int8": "s8", "int4": "s4", "fp8": "s8"}  # only their width matters


def describe_instances(arguments: argparse.Namespace) -> Iterator[str]:
    gpu = as_present(GPUS[arguments.target])
    workload, rows = _workload(arguments, gpu)
    verdicts = {each: objection(each, gpu, workload) for each in catalogue(gpu, workload)}
    refused = {each: reason for each, reason in verdicts.items() if reason}
    costs = {each: cycles(each, gpu, workload, rows) for each in verdicts if each not in refused}
    yield f"{workload}, on {gpu.name}: {len(costs)} of {len(verdicts)} instances fit"
    if arguments.refused:
        yield from (f"{each}  {reason}" for each, reason in refused.items())
        return
    if costs:
        default = ranked(gpu, workload, rows)[0]
        best = sorted(costs, key=lambda each: (each != default, costs[each]))
        if not arguments.all:
            firsts = {(each.block, each.is_streamed, each.pipeline): each for each in reversed(best)}
            best = sorted(firsts.values(), key=best.index)
        width = max(len(str(each)) for each in best)
        yield f"\nThe first is the default. Costs are relative to it, by a model of {gpu.example}; none is measured."
        yield f"{'instance':{width}}   cost  threads   shared  registers"
        for each in best:
            frame = f"{each.threads(gpu):7}  {each.shared_bytes(gpu) / KIB:3.3g} KiB"
            yield f"{each!s:{width}}  {costs[each] / costs[default]:5.2f}  {frame}  {registers(each, gpu, workload):9}"
        if len(best) < len(costs):
            yield f"Those are the best of each tile and pipeline. --all lists the other {len(costs) - len(best)}."
    yield "\nRefused, each for the first fault found. --refused lists them."
    yield from _summary(refused)


def _summary(refused: dict[Instance, Objection]) -> Iterator[str]:
    reasons: dict[str, list[str]] = defaultdict(list)
    for kind, reason in refused.values():
        reasons[kind].append(reason)
    for kind, found in sorted(reasons.items(), key=lambda each: -len(each[1])):
        yield f"{len(found):7}  {kind}{', such as' * (len(set(found)) > 1)}: {found[0]}"


def _workload(arguments: argparse.Namespace, gpu: Gpu) -> tuple[Workload, int]:
    if not (found := re.fullmatch(r"([0-9]{1,12})x([0-9]{1,12})x([0-9]{1,12})", arguments.shape)):
        raise Error(f"{arguments.shape!r:.60} is not a shape; expected MxNxK, such as 4096x4096x4096")
    m, n, k = map(int, found.groups())
    for shape in (m, k), (n, k), (m, n):
        check_shape(shape)
    if arguments.weights and arguments.layout == "rr":
        raise Error("quantized weights are always packed column-major; leave out --layout")
    dtype, codes = arguments.dtype or gpu.dtypes[0], _CODES.get(arguments.weights)
    of_b = 0 if codes else k if arguments.layout == "rc" else n
    alignments = alignment(k), alignment(of_b), alignment(n)
    return Workload(1, (m, n, k), (m, n, k), dtype, codes or dtype, bool(codes), arguments.layout, alignments), m
