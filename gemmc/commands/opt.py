"""`gemmc-opt`: runs passes over MLIR, as `mlir-opt` does."""

import argparse
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .. import __version__, jit
from ..lowering import translate
from ..passes.pipeline import PASSES, run_passes
from ..passes.support.annotations import target_of
from ..passes.support.base import Pass
from ..passes.support.errors import Error, InternalError, Refusal
from ..passes.support.limits import MAX_TEXT
from ..passes.support.mlir import context, ir
from ..passes.support.parsing import parse
from .console import describe, run_command
from .execute import Comparison
from .expectations import unmet_expectations
from .pass_flags import PIPELINE_OPTIONS, TARGET_OPTIONS, WHOLE_PIPELINE, SetTarget, parse_pipeline, passes_for

_COMMAND = "gemmc-opt"
_SPLIT = "// -----"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        _COMMAND,
        usage='%(prog)s [options] [--PASS[="OPTION=VALUE ..."] ...] [input]',
        description="Runs gemmc's passes and upstream MLIR's, in the order given, over a file of MLIR.",
        epilog=_describe_passes(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", help="a file, or - for standard input (the default)")
    parser.add_argument("-o", dest="output", metavar="FILE", default="-", help="write here, not to standard output")
    parser.add_argument("--version", action="version", version=f"{_COMMAND} {__version__}")
    parser.add_argument("--emit", choices=("mlir", "llvm", "asm"), default="mlir", help="what to print at the end")
    parser.add_argument("--pass-pipeline", metavar="TEXT", help="such as 'builtin.module(fuse,tile-cache{mc=96},cse)'")
    for flag, help in {
        "--run": "execute the result and the input on seeded data, and fail if the numbers differ",
        "--split-input-file": f"treat each piece between '{_SPLIT}' lines on its own",
        "--verify-diagnostics": "check errors against the input's expected-error comments",
        "--allow-unregistered-dialect": "accept ops from unknown dialects",
        "--mlir-print-ir-before-all": "print the IR before each pass, on standard error",
        "--mlir-print-ir-after-all": "print the IR after each pass, on standard error",
        "--mlir-print-op-generic": "print ops in the generic form",
        "--mlir-print-debuginfo": "print locations",
        "--mlir-print-local-scope": "print maps in place, not as aliases",
        "--mlir-timing": "print the time that each pass took, on standard error",
    }.items():
        parser.add_argument(flag, action="store_true", help=help)
    for when in "before", "after":
        parser.add_argument(f"--mlir-print-ir-{when}", metavar="PASSES", default="", help=f"print the IR {when} these")
    return parser


def _describe_passes() -> str:
    entries = {
        WHOLE_PIPELINE: ("All the passes below, in this order.", PIPELINE_OPTIONS),
        SetTarget.name: (SetTarget.__doc__, TARGET_OPTIONS),
    } | {
        name: (kind.__doc__, {key: field.metadata["help"] for key, field in kind.options().items()})
        for name, kind in PASSES.items()
    }
    lines = ["passes:"]
    for name, (summary, options) in entries.items():
        lines += [f"  --{name:24}{summary}", *(f"      {key + '=':24}{help}" for key, help in options.items())]
    return "\n".join([*lines, "", "Any other flag is one of upstream's passes, such as --canonicalize or --cse."])


def _parse_command_line(words: Sequence[str]) -> tuple[argparse.Namespace, list[Pass]]:
    """argparse knows the options; what it does not know is a pass. Like LLVM's tools, this takes one dash or two."""
    parser = _parser()
    known = {flag for action in parser._actions for flag in action.option_strings}
    options, flags = [], []
    for word in words:
        name, _, value = word.lstrip("-").partition("=")
        if len(name) < 2 or not word.startswith("-"):
            options.append(word)
        elif f"--{name}" in known:
            options.append("--" + word.lstrip("-"))
        else:
            flags.append((name, value))
    arguments = parser.parse_args(options)
    if arguments.pass_pipeline is None:
        return arguments, [step for name, value in flags for step in passes_for(name, value)]
    if flags:
        raise Error("--pass-pipeline cannot be used with individual pass flags")
    return arguments, parse_pipeline(arguments.pass_pipeline)


def _read(path: str) -> str:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, encoding="utf-8-sig") as file:
            return file.read(MAX_TEXT + 1)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8 (MLIR bytecode is not read)") from None


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    """Each with the number of lines before it."""
    skipped = 0
    for piece in re.split(rf"^[ \t]*{_SPLIT}[ \t]*$", text, flags=re.MULTILINE):
        yield skipped, piece
        skipped += piece.count("\n")


class _Driver:
    def __init__(self, arguments: argparse.Namespace, passes: list[Pass]) -> None:
        self.arguments, self.passes = arguments, passes
        self.file = "<stdin>" if arguments.input == "-" else arguments.input
        self.seconds: dict[str, float] = defaultdict(float)

    def process(self, text: str, skipped_lines: int) -> str | None:
        """The output, or None once the failure has been reported."""
        output, error = "", None
        try:
            output = self._transform(text)
        except InternalError:
            raise
        except Error as refusal:
            error = refusal
        problems = unmet_expectations(text, error) if self.arguments.verify_diagnostics else filter(None, [error])
        failed = False
        for problem in problems:
            if isinstance(problem, Refusal) and not problem.file:
                line = problem.line and problem.line + skipped_lines
                problem = Refusal(problem.reason, self.file, line, problem.column)
            print(describe(problem, _COMMAND), file=sys.stderr)
            failed = True
        return None if failed else output

    def _transform(self, text: str) -> str:
        module = parse(text)
        comparison = Comparison(module) if self.arguments.run else None
        run_passes(module, _with_default_target(self.passes), lambda step: self._watch(step, module))
        if comparison:
            print(f"{_COMMAND}: {comparison.check(module)}", file=sys.stderr)
        if self.arguments.emit == "mlir":
            return self._print(module)
        SetTarget().run(module)
        source = translate(module)
        return source if self.arguments.emit == "llvm" else jit.assembly(source, target_of(module).features)

    @contextmanager
    def _watch(self, step: Pass, module: ir.Module) -> Iterator[None]:
        name = str(step).partition("{")[0]
        self._dump("before", name, module)
        start = time.perf_counter()
        yield
        self.seconds[name] += time.perf_counter() - start
        self._dump("after", name, module)

    def _dump(self, when: str, name: str, module: ir.Module) -> None:
        chosen = getattr(self.arguments, f"mlir_print_ir_{when}").split(",")
        if getattr(self.arguments, f"mlir_print_ir_{when}_all") or name in chosen:
            title = name.title().replace("-", "")
            print(
                f"// -----// IR Dump {when.title()} {title} ({name}) //----- //\n{self._print(module)}", file=sys.stderr
            )

    def _print(self, module: ir.Module) -> str:
        text = module.operation.get_asm(
            print_generic_op_form=self.arguments.mlir_print_op_generic,
            enable_debug_info=self.arguments.mlir_print_debuginfo,
            use_local_scope=self.arguments.mlir_print_local_scope,
        )
        return text.rstrip("\n") + "\n"

    def report_timing(self) -> None:
        total = sum(self.seconds.values())
        rule = f"==={'-' * 73}==="
        lines = [rule, "... Execution time report ...".center(79), rule, f"  Total Execution Time: {total:.4f} seconds"]
        lines += ["", "  ----Wall Time----  ----Name----"]
        for name, seconds in (*self.seconds.items(), ("Total", total)):
            lines.append(f"  {seconds:8.4f} ({seconds / (total or 1):6.1%})  {name}")
        print("\n".join(lines), file=sys.stderr)


def _with_default_target(passes: list[Pass]) -> list[Pass]:
    for position, step in enumerate(passes):
        if isinstance(step, SetTarget):
            break
        if step.needs_target:
            return [*passes[:position], SetTarget(), *passes[position:]]
    return passes


def _run(words: Sequence[str]) -> int:
    with context() as current:
        arguments, passes = _parse_command_line(words)
        current.allow_unregistered_dialects = arguments.allow_unregistered_dialect
        driver, text = _Driver(arguments, passes), _read(arguments.input)
        pieces = _pieces(text) if arguments.split_input_file and len(text) <= MAX_TEXT else [(0, text)]
        outputs = [driver.process(piece, skipped) for skipped, piece in pieces]
    if arguments.mlir_timing:
        driver.report_timing()
    result = f"\n{_SPLIT}\n".join(output or "" for output in outputs)
    if arguments.output == "-":
        sys.stdout.write(result)
    elif None not in outputs:  # a failure leaves the file as it was
        Path(arguments.output).write_text(result, encoding="utf-8")
    return int(None in outputs)


def main(words: Sequence[str] | None = None) -> int:
    return run_command(_COMMAND, lambda: _run(sys.argv[1:] if words is None else words))
