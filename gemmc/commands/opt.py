"""`gemmc-opt`: runs passes over MLIR, as `mlir-opt` does."""

import argparse
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..gpu import backends
from ..gpu import lowering as gpu_lowering
from ..lowering.stages import is_for_gpu
from ..lowering.translating import translate, translate_apart
from ..passes.abi.lower_to_llvm import spell_floats_as_bits
from ..passes.core.errors import Diagnostic, Error, Refusal
from ..passes.core.limits import MAX_TEXT
from ..passes.dialect.ops import verify_dialect
from ..passes.gpu.ir.attributes import gpu_of
from ..passes.ir.annotations import target_of
from ..passes.ir.base import Pass
from ..passes.ir.mlir import context, ir, walk
from ..passes.ir.parsing import flatten, parse
from ..passes.machine.target import GPU_ATTRIBUTE
from ..passes.pipeline import run_passes
from ..process.haste import in_haste
from ..runtime import jit
from .console import read_mlir, report, run_command
from .execute import Comparison
from .expectations import unmet_expectations
from .opt_options import COMMAND, SPLIT_MARKER, parse_command_line
from .pass_flags import SetTarget, resolved


def main(words: Sequence[str] | None = None) -> int:
    return run_command(COMMAND, lambda: _run(sys.argv[1:] if words is None else words))


def _run(words: Sequence[str]) -> int:
    with in_haste(), context() as current:
        arguments, passes = parse_command_line(words)
        text = read_mlir(arguments.input)
        expected = resolved(passes, GPU_ATTRIBUTE in text)
        if arguments.dump_pass_pipeline:
            print(f"builtin.module({','.join(map(str, expected))})", file=sys.stderr)
        printed = {*arguments.mlir_print_ir_before, *arguments.mlir_print_ir_after}
        for name in printed - set(map(_bare_name, expected)):
            raise Error(f"cannot print the IR at {name!r:.60}: it is not among the passes to run")
        driver = _PassRunner(arguments, passes)
        pieces = _pieces(text) if arguments.split_input_file and len(text) <= MAX_TEXT else [(0, text)]
        with current.attach_diagnostic_handler(driver.note):
            outputs = [driver.process(piece, skipped) for skipped, piece in pieces]
    if arguments.mlir_timing:
        _report_timing(driver.seconds)
    result = f"\n{SPLIT_MARKER}\n".join(output or "" for output in outputs)
    if arguments.output == "-":
        sys.stdout.write(result)
    elif None not in outputs:  # a failure leaves the file as it was
        Path(arguments.output).write_text(result, encoding="utf-8")
    return int(None in outputs)


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    """Splits the text at the split markers, and yields each piece after the number of lines before it."""
    skipped = 0
    for piece in re.split(rf"^[ \t]*{SPLIT_MARKER}(?!// IR Dump).*$", text, flags=re.MULTILINE):
        yield skipped, piece
        skipped += piece.count("\n")


def _bare_name(step: Pass) -> str:
    """Returns a pass's name without its nesting and options: `cse` for `func.func(cse{...})`."""
    return re.findall(r"[\w.-]+", str(step).partition("{")[0])[-1]


class _PassRunner:
    def __init__(self, arguments: argparse.Namespace, passes: list[Pass]) -> None:
        self.arguments, self.passes = arguments, passes
        self.seconds: dict[str, float] = defaultdict(float)
        self.diagnostics: list[Diagnostic] = []

    def note(self, reported: ir.Diagnostic) -> bool:
        """Takes upstream's warnings and remarks. Its errors arrive as exceptions."""
        self.diagnostics += flatten(reported)
        return True

    def process(self, text: str, skipped_lines: int) -> str | None:
        """Runs the passes on one piece of input. Returns the output, or None once a failure has been reported."""
        output, self.diagnostics = "", []
        try:
            output = self._transform(text)
        except Error as error:
            self.diagnostics += error.diagnostics if isinstance(error, Refusal) else [Diagnostic("error", str(error))]
        shown = unmet_expectations(text, self.diagnostics) if self.arguments.verify_diagnostics else self.diagnostics
        file = "<stdin>" if self.arguments.input == "-" else self.arguments.input
        for each in shown:
            is_in_input = each.line and not each.file
            report(each._replace(file=file, line=each.line + skipped_lines) if is_in_input else each, COMMAND)
        return None if any(each.severity == "error" for each in shown) else output

    def _transform(self, text: str) -> str:
        module = parse(text, self.arguments.allow_unregistered_dialect)
        verify_dialect(module)
        comparison = Comparison(module) if self.arguments.run else None
        passes = resolved(self.passes, is_for_gpu(module))
        run_passes(module, passes, lambda step: self._watch(_bare_name(step), module), verify_each=True)
        if comparison:
            print(f"{COMMAND}: {comparison.check(module)}", file=sys.stderr)
        if self.arguments.emit == "mlir":
            return self._print(module)
        if is_for_gpu(module):
            source = gpu_lowering.translate(module)
            return source if self.arguments.emit == "llvm" else backends.assembly(source, gpu_of(module))
        SetTarget().run(module)
        spell_floats_as_bits(walk(module))  # in case upstream's passes did the lowering
        if self.arguments.emit == "llvm":
            return translate(module)
        return "".join(jit.assembly(each, target_of(module).features) for each in translate_apart(module))

    @contextmanager
    def _watch(self, name: str, module: ir.Module) -> Iterator[None]:
        asked = self.arguments
        if asked.mlir_print_ir_before_all or name in asked.mlir_print_ir_before:
            self._dump("Before", name, module)
        unchanged = self._print(module) if asked.mlir_print_ir_after_change else None
        start = time.perf_counter()
        try:
            yield
        except Error:
            if asked.mlir_print_ir_after_failure:
                self._dump("After Failure of", name, module)
            raise
        self.seconds[name] += time.perf_counter() - start
        if (asked.mlir_print_ir_after_all or name in asked.mlir_print_ir_after) and self._print(module) != unchanged:
            self._dump("After", name, module)

    def _dump(self, when: str, name: str, module: ir.Module) -> None:
        title = name.title().replace("-", "")
        print(f"// -----// IR Dump {when} {title} ({name}) //----- //\n{self._print(module)}", file=sys.stderr)

    def _print(self, module: ir.Module) -> str:
        text = module.operation.get_asm(
            large_elements_limit=self.arguments.mlir_elide_elementsattrs_if_larger,
            print_generic_op_form=self.arguments.mlir_print_op_generic,
            enable_debug_info=self.arguments.mlir_print_debuginfo,
            use_local_scope=self.arguments.mlir_print_local_scope,
        )
        return text.rstrip("\n") + "\n"


def _report_timing(seconds: dict[str, float]) -> None:
    total, rule = sum(seconds.values()), f"==={'-' * 73}==="
    lines = [rule, "... Execution time report ...".center(79), rule, f"  Total Execution Time: {total:.4f} seconds"]
    lines += ["", "  ----Wall Time----  ----Name----"]
    lines += [
        f"  {each:8.4f} ({each / (total or 1):6.1%})  {name}" for name, each in (seconds | {"Total": total}).items()
    ]
    print("\n".join(lines), file=sys.stderr)
