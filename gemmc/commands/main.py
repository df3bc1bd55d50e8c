"""The `gemmc` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import __version__, export
from ..arrays.dtypes import FLOATS
from ..driver.inputs import take_apart
from ..graph.source import Source
from ..machine.cpus import TARGETS
from ..machine.targets import GPU_TARGETS
from ..passes.core.errors import Error, Refusal
from ..weights.kinds import schemes
from .console import input_name, read_mlir, report, run_command

_TARGET_HELP = f"host (the default), {', '.join(TARGETS)}, or LLVM's name for a CPU"
_INSTANCE_WEIGHTS = "int8", "int4", "fp8"


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def sizes(text: str) -> dict[str, int]:
    found = {name: int(size) for name, size in (each.split("=") for each in text.split(","))}
    if min(found.values()) < 0:
        raise ValueError
    return found


def _add_scheme(command: argparse.ArgumentParser) -> None:
    command.add_argument("--weights", choices=list(schemes()), help="quantize the float weights first")
    command.add_argument("--group", type=int, help="weights for each scale (default: 32 under 8 bits, else a channel)")
    command.add_argument("--activations", choices=("int8", "int8-block"), help="quantize the activations on the fly")


def _add_layers(command: argparse.ArgumentParser, targets: str) -> None:
    command.add_argument(
        "subjects",
        nargs="+",
        metavar="SHAPE|MODEL",
        help="MxNxK such as 384x3072x768; a .safetensors, .gguf or .onnx file; a folder; or a name on Hugging Face",
    )
    command.add_argument("--dtype", choices=FLOATS, help="default: f32 for a shape, and a model's own")
    _add_scheme(command)
    command.add_argument("--threads", type=int, help="default: the CPUs that this process may use")
    command.add_argument("--target", default="host", help=targets)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("gemmc", description="A compiler for GEMM layers.")
    parser.add_argument("--version", action="version", version=f"gemmc {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the CPU, its caches and the chosen target")
    check = commands.add_parser("check", help="test and time every scheme and op on this hardware, and print a report")
    check.add_argument("--target", default="host", help=f"{_TARGET_HELP}; or a GPU: {', '.join(GPU_TARGETS)}")
    check.add_argument("--threads", type=int, help="default: the CPUs that this process may use")
    check.add_argument("--only", default="", metavar="TEXT", help="test only the cases with this in their name")
    check.add_argument("--no-speed", action="store_true", help="time nothing")
    bench = commands.add_parser("bench", help="time linear layers and ONNX models beside whichever peers are installed")
    _add_layers(bench, _TARGET_HELP)
    bench.add_argument("--rows", type=counts, default=[1, 128], metavar="M,M", help="for models (default: 1,128)")
    bench.add_argument("--sizes", type=sizes, default={}, metavar="NAME=N,...", help="for a whole ONNX model")
    bench.add_argument("--text", metavar="FILE", help="also show a language model's loss on this UTF-8 text")
    bench.add_argument("--tokens", type=int, help="the most of the text to take (default: 4096)")
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")
    tune = commands.add_parser("tune", help="find the fastest kernels for linear layers, for later compiles to use")
    _add_layers(tune, f"{_TARGET_HELP}; or a GPU: {', '.join(GPU_TARGETS)}")
    tune.add_argument("--seconds", type=float, help="the most to spend on each layer (default: 30)")
    instances = commands.add_parser("instances", help="list a GPU target's kernels for a GEMM, the best first")
    instances.add_argument("shape", metavar="MxNxK")
    instances.add_argument("--target", choices=GPU_TARGETS, required=True)
    instances.add_argument("--dtype", choices=FLOATS, help="default: f16, and f32 for opencl")
    instances.add_argument("--weights", choices=_INSTANCE_WEIGHTS, help="default: floats of the dtype")
    instances.add_argument("--layout", choices=("rc", "rr"), default="rc", help="B as N x K (the default) or as K x N")
    shown = instances.add_mutually_exclusive_group()
    shown.add_argument("--all", action="store_true", help="list every one that fits, and not only the best")
    shown.add_argument("--refused", action="store_true", help="list those that do not fit, each with its reason")
    cache = commands.add_parser("cache", help="show or empty the cache").add_subparsers(dest="action", required=True)
    cache.add_parser("info", help="show where it is and what it holds")
    clear = cache.add_parser("clear", help="remove the compiled code")
    clear.add_argument("--tuning", action="store_true", help="remove the tuning results too")
    export = commands.add_parser("export", help="compile MLIR or ONNX to an object file, a C header and packed weights")
    export.add_argument(
        "file", metavar="FILE", help="an .onnx file, or linalg as text or bytecode; - is standard input"
    )
    _add_scheme(export)
    export.add_argument("-o", "--output", default=".", metavar="FOLDER", help="default: the current one")
    export.add_argument("--name", default="layer", help="of the files, and the prefix in C (default: layer)")
    export.add_argument("--threads", type=int, help="the most that a call uses (default: this process's CPUs)")
    export.add_argument("--target", default="host", help=_TARGET_HELP)
    return parser


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "info":
        from .info import describe_machine

        print(describe_machine())
        return 0
    if arguments.command == "check":
        from .check import check

        return check(arguments)
    if arguments.command == "export":
        return _export(arguments)
    if arguments.command == "cache":
        from .cache import clear_cache, describe_cache

        print(describe_cache() if arguments.action == "info" else clear_cache(arguments.tuning))
        return 0
    if arguments.command == "instances":
        from .instances import describe_instances

        print("\n".join(describe_instances(arguments)))
        return 0
    if arguments.command == "tune":
        from .tune import tune

        return tune(arguments)
    from .bench import bench

    return bench(arguments)


def _source_of(arguments: argparse.Namespace) -> Source:
    from .whole_models import graph_of, is_onnx

    if is_onnx(arguments.file):
        return graph_of(arguments.file, arguments)
    if arguments.weights or arguments.activations or arguments.group:
        raise Error("--weights, --group and --activations are for an .onnx file")
    return take_apart(read_mlir(arguments.file)[0], input_name(arguments.file))


def _export(arguments: argparse.Namespace) -> int:
    try:
        source = _source_of(arguments)
        export(source, arguments.output, arguments.name, arguments.target, arguments.threads)
    except Refusal as refusal:
        for diagnostic in refusal.diagnostics:
            report(diagnostic._replace(file=diagnostic.file or arguments.file), "gemmc")
        return 1
    print(f"wrote {Path(arguments.output, arguments.name)}.o, .h and .weights, for the target {arguments.target}")
    return 0


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(words)
    return run_command("gemmc", lambda: _run(arguments))
