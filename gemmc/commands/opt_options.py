"""The command line of `gemmc-opt`."""

import argparse
import difflib
import re
import textwrap
from collections.abc import Sequence

from .. import __version__
from ..passes.core.errors import Error
from ..passes.gpu.pipeline import GPU_PIPELINE
from ..passes.ir.base import Pass
from .pass_flags import (
    PASS_NAMES,
    PASSES,
    PIPELINE_OPTIONS,
    TARGET_OPTIONS,
    WHOLE_PIPELINE,
    SetTarget,
    UnknownPass,
    parse_pipeline,
    passes_for,
)

COMMAND = "gemmc-opt"
SPLIT_MARKER = "// -----"

_SWITCHES = {
    "--run": "execute the result and the input on seeded data, and fail if the numbers differ",
    "--run-reproducer": "first run the passes that the input names, as a reproducer of mlir-opt's or gemmc's does",
    "--emit-bytecode": "write MLIR bytecode, not text",
    "--remarks": "print what gemmc's passes say of their decisions, on standard error",
    "--show-dialects": "print the dialects that can be read, and exit",
    "--split-input-file": f"treat each piece between '{SPLIT_MARKER}' lines on its own",
    "--verify-diagnostics": "check diagnostics against the input's expected-error comments and the like",
    "--allow-unregistered-dialect": "accept ops from unknown dialects",
    "--dump-pass-pipeline": "print the passes that will run",
    "--mlir-print-ir-before-all": "print the IR before each pass, on standard error",
    "--mlir-print-ir-after-all": "print the IR after each pass",
    "--mlir-print-ir-after-change": "of those, only after the passes that change it",
    "--mlir-print-ir-after-failure": "print the IR after a pass that fails",
    "--mlir-print-op-generic": "print ops in the generic form",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-local-scope": "print maps in place, not as aliases",
    "--mlir-print-skip-regions": "leave out the ops' regions",
    "--mlir-pretty-debuginfo": "print locations in a form that is easier to read, but does not parse",
    "--mlir-use-nameloc-as-prefix": "name values after their locations",
    "--mlir-timing": "print the time that each pass took, on standard error",
    **dict.fromkeys(["--mlir-disable-threading", "--mlir-print-ir-module-scope", "--verify-each"], "always on"),
}
# Other flags of `mlir-opt` and LLVM, by how they start.
_OF_MLIR_OPT = re.compile(
    r"(mlir|remarks?|debug|load-(dialect|pass)|(log|profile)-(mlir-)?actions|emit-bytecode|elide-(resource|all)|verify"
    r"|irdl-file|no-implicit-module|output-split-marker|disable-i2p|color|help|stats|time-passes)(-.*)?"
)


def parse_command_line(words: Sequence[str]) -> tuple[argparse.Namespace, list[Pass]]:
    """Returns the options and the passes to run.

    Any flag that argparse does not know is a pass. Like LLVM's tools, this takes one dash or two.
    """
    parser = _parser()
    known = {flag for action in parser._actions for flag in action.option_strings}
    options, flags = [], []
    for word in words:
        name, _, value = word.lstrip("-").partition("=")
        if len(name) < 2 or not word.startswith("-"):
            options.append(word)
        elif f"--{name}" in _SWITCHES and value in ("true", "1", "false", "0"):
            options += [f"--{name}"] if value in ("true", "1") else []
        elif f"--{name}" in known:
            options.append("--" + word.lstrip("-"))
        else:
            flags.append((name, value))
    passes = [step for name, value in flags for step in _passes_of_flag(name, value, known)]
    arguments = parser.parse_args(options)
    if arguments.emit_bytecode and (arguments.emit != "mlir" or arguments.split_input_file):
        raise Error("--emit-bytecode writes one module, so it cannot be used with --emit or --split-input-file")
    if arguments.emit_bytecode_version is not None and not arguments.emit_bytecode:
        raise Error("--emit-bytecode-version needs --emit-bytecode")
    if arguments.pass_pipeline is None:
        return arguments, passes
    if flags:
        raise Error("--pass-pipeline cannot be used with individual pass flags")
    return arguments, parse_pipeline(arguments.pass_pipeline)


def _passes_of_flag(name: str, value: str, known: set[str]) -> list[Pass]:
    """Returns the passes that a flag stands for. If there are none, it says whether a flag or a pass seems meant."""
    try:
        return passes_for(name, value)
    except UnknownPass:
        flags = [flag.removeprefix("--") for flag in known if flag.startswith("--")]
        closest = next(iter(difflib.get_close_matches(name, [*flags, *PASS_NAMES], 1, cutoff=0.7)), None)
        hint = f"did you mean --{closest}? " if closest in flags else ""
        if _OF_MLIR_OPT.fullmatch(name):
            problem = f"unsupported flag --{name:.80}: {COMMAND} has only some of mlir-opt's"
        elif hint:
            problem = f"unknown flag --{name:.80}"
        elif closest:
            raise
        else:
            problem = f"--{name:.80} is neither a flag nor a pass"
        raise Error(f"{problem}; {hint}--help lists the flags and gemmc's passes") from None


def with_default_target(passes: list[Pass]) -> list[Pass]:
    """Sets a target ahead of the first pass that needs one, unless one is set by then."""
    for position, step in enumerate(passes):
        if isinstance(step, SetTarget):
            break
        if step.needs_target:
            return [*passes[:position], SetTarget(), *passes[position:]]
    return passes


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        COMMAND,
        usage='%(prog)s [options] [--PASS[="OPTION=VALUE ..."] ...] [input]',
        description="Runs gemmc's passes and upstream MLIR's, in the order given, over a file of MLIR.",
        epilog=_describe_passes(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("input", nargs="?", default="-", help="text or bytecode: a file, or - for standard input (the default)")
    add("-o", dest="output", metavar="FILE", default="-", help="write here, not to standard output")
    add("--version", action="version", version=f"{COMMAND} {__version__}")
    add("--list-passes", action="version", version=_describe_passes(), help="show gemmc's passes and exit")
    add("--emit", choices=("mlir", "llvm", "asm"), default="mlir", help="what to print at the end")
    add("-p", "--pass-pipeline", metavar="TEXT", help="such as 'builtin.module(fuse,tile-cache{mc=96},cse)'")
    for flag, help in _SWITCHES.items():
        add(flag, action="store_true", help=help)
    for when in "before", "after":
        help = f"print the IR {when} these passes"
        add(
            f"--mlir-print-ir-{when}",
            action="extend",
            type=lambda x: x.split(","),
            default=[],
            metavar="A,B",
            help=help,
        )
    add("--mlir-elide-elementsattrs-if-larger", type=_count, metavar="N", help="leave out larger constants")
    add("--mlir-elide-resource-strings-if-larger", type=_count, metavar="N", help="leave out larger resources")
    add("--mlir-timing-display", choices=("tree", "list"), default="tree", help="in order, or the slowest first")
    add("--emit-bytecode-version", type=_count, metavar="N", help="for an older MLIR to read")
    add("--remarks-filter", type=_pattern, metavar="REGEX", help="print the remarks whose topic or pass matches")
    return parser


def _count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r:.60}")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r:.60} is not a regular expression: {error}") from None


def _describe_passes() -> str:
    entries = {
        WHOLE_PIPELINE: ("All the passes for the target's kind, in order.", PIPELINE_OPTIONS),
        SetTarget.name: (SetTarget.__doc__, TARGET_OPTIONS),
    } | {
        name: (kind.__doc__, {key: field.metadata.get("help", "") for key, field in kind.options().items()})
        for name, kind in PASSES.items()
    }
    lines = ["passes:"]
    for name, (summary, options) in entries.items():
        lines += [f"  --{name:24}{summary}", *(f"      {key + '=':24}{help}" for key, help in options.items())]
    order = ", ".join(step.name for step in GPU_PIPELINE)
    of_gpus = textwrap.fill(f"A CPU takes those up to lower-to-llvm. A GPU takes {order}.", 110, break_on_hyphens=False)
    return "\n".join(
        [*lines, "", of_gpus, "", "Any other flag is one of upstream's passes, such as --canonicalize or --cse."]
    )
