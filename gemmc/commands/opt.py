"""`gemmc-opt`: runs passes over MLIR, as `mlir-opt` does."""

import argparse
import io
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..driver.mlir_files import decode
from ..gpu import backends
from ..gpu import lowering as gpu_lowering
from ..lowering.preparing import split_preparation
from ..lowering.stages import is_for_gpu
from ..lowering.translating import translate, translate_apart
from ..machine import jit
from ..passes.abi.lower_to_llvm import spell_floats_as_bits
from ..passes.core.errors import Diagnostic, Error, Refusal
from ..passes.dialect.ops import verify_dialect
from ..passes.gpu.ir.attributes import gpu_of
from ..passes.ir.annotations import target_of
from ..passes.ir.base import Pass, collect_remarks
from ..passes.ir.mlir import context, ir, walk
from ..passes.ir.parsing import flatten, parse
from ..passes.machine.target import GPU_ATTRIBUTE
from ..passes.pipeline import run_passes
from ..passes.plan.hoist_constants import HoistConstants
from ..process.haste import in_haste
from .console import input_name, read_mlir, report, run_command, show_fault
from .execute import Comparison
from .expectations import unmet_expectations
from .opt_options import COMMAND, SPLIT_MARKER, parse_command_line, with_default_target
from .pass_flags import SetTarget, resolved
from .reproducers import RESOURCE, flags_of_reproducer


def main(words: Sequence[str] | None = None) -> int:
    return run_command(COMMAND, lambda: _run(sys.argv[1:] if words is None else words))


def _run(words: Sequence[str]) -> int:
    with in_haste(), context() as current:
        arguments, passes = parse_command_line(words)
        if arguments.show_dialects:
            print(f"Available Dialects: {','.join(_dialects())}")
            return 0
        text = decode(read_mlir(arguments.input)[0], input_name(arguments.input))
        if arguments.run_reproducer:
            # Only its passes and --emit: a file must not choose to be executed, or where the output goes.
            saved, first = parse_command_line(flags_of_reproducer(text))
            passes = [*first, *passes]
            arguments.emit = saved.emit if arguments.emit == "mlir" and not arguments.emit_bytecode else arguments.emit
        passes = with_default_target(passes)
        expected = resolved(passes, GPU_ATTRIBUTE in text)
        if arguments.dump_pass_pipeline:
            print(f"builtin.module({','.join(map(str, expected))})", file=sys.stderr)
        printed = {*arguments.mlir_print_ir_before, *arguments.mlir_print_ir_after}
        for name in printed - set(map(_bare_name, expected)):
            raise Error(f"cannot print the IR at {name!r:.60}: it is not among the passes to run")
        driver = _PassRunner(arguments, passes)
        pieces = _pieces(text) if arguments.split_input_file else [(0, text)]
        with current.attach_diagnostic_handler(driver.note):
            outputs = [driver.process(piece, skipped) for skipped, piece in pieces]
    if arguments.mlir_timing:
        _report_timing(driver.seconds, slowest_first=arguments.mlir_timing_display == "list")
    result = f"\n{SPLIT_MARKER}\n".encode().join(output or b"" for output in outputs)
    if arguments.output == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(result)
    elif None not in outputs:  # a failure leaves the file as it was
        Path(arguments.output).write_bytes(result)
    return int(None in outputs)


def _dialects() -> list[str]:
    """Lists the registered dialects. The bindings cannot, but the parser does when it meets an unknown one."""
    try:
        parse("unknown.op")
    except Refusal as refusal:
        for note in refusal.diagnostics:
            if found := re.search(r"dialects: ([\w, ]+)", note.reason):
                return re.findall(r"\w+", found[1])
    raise Error("this build of MLIR does not list its dialects")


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
        if f"unknown external resources for '{RESOURCE}'" not in reported.message:
            self.diagnostics += flatten(reported)
        return True

    def process(self, text: str, skipped_lines: int) -> bytes | None:
        """Runs the passes on one piece of input. Returns the output, or None once a failure has been reported."""
        output, self.diagnostics = b"", []
        try:
            output = self._transform(text)
        except Error as error:
            show_fault(error)
            self.diagnostics += error.diagnostics if isinstance(error, Refusal) else [Diagnostic("error", str(error))]
        shown = unmet_expectations(text, self.diagnostics) if self.arguments.verify_diagnostics else self.diagnostics
        file = "<stdin>" if self.arguments.input == "-" else self.arguments.input
        for each in shown:
            is_in_input = each.line and not each.file
            report(each._replace(file=file, line=each.line + skipped_lines) if is_in_input else each, COMMAND)
        return None if any(each.severity == "error" for each in shown) else output

    def _transform(self, text: str) -> bytes:
        module = parse(text, self.arguments.allow_unregistered_dialect)
        verify_dialect(module)
        comparison = Comparison(module) if self.arguments.run else None
        passes = resolved(self.passes, is_for_gpu(module))
        run_passes(module, passes, lambda step: self._watch(_bare_name(step), module), verify_each=True)
        if comparison:
            print(f"{COMMAND}: {comparison.check(module)}", file=sys.stderr)
        return self._bytecode(module) if self.arguments.emit_bytecode else self._text(module).encode()

    def _bytecode(self, module: ir.Module) -> bytes:
        stream = io.BytesIO()
        try:
            module.operation.write_bytecode(stream, self.arguments.emit_bytecode_version)
        except ValueError as error:
            raise Error(f"cannot write the bytecode: {error}") from None
        return stream.getvalue()

    def _text(self, module: ir.Module) -> str:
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
            with self._reporting_remarks(name):
                yield
        except Error:
            if asked.mlir_print_ir_after_failure:
                self._dump("After Failure of", name, module)
            raise
        self.seconds[name] += time.perf_counter() - start
        if name == HoistConstants.name and asked.emit == "asm" and not is_for_gpu(module):
            split_preparation(module)  # as `compile` does
        if (asked.mlir_print_ir_after_all or name in asked.mlir_print_ir_after) and self._print(module) != unchanged:
            self._dump("After", name, module)

    @contextmanager
    def _reporting_remarks(self, name: str) -> Iterator[None]:
        """Makes diagnostics of the remarks that were asked for, even those of a pass that then fails."""
        pattern = self.arguments.remarks_filter
        with collect_remarks() as remarks:
            try:
                yield
            finally:
                for gemm, topic, text in remarks:
                    if pattern.search(topic) or pattern.search(name) if pattern else self.arguments.remarks:
                        about = "" if gemm is None else f"GEMM {gemm}: "
                        self.diagnostics.append(Diagnostic("remark", f"[{name}] {about}{topic}: {text}"))

    def _dump(self, when: str, name: str, module: ir.Module) -> None:
        title = name.title().replace("-", "")
        print(f"// -----// IR Dump {when} {title} ({name}) //----- //\n{self._print(module)}", file=sys.stderr)

    def _print(self, module: ir.Module) -> str:
        text = module.operation.get_asm(
            large_elements_limit=self.arguments.mlir_elide_elementsattrs_if_larger,
            large_resource_limit=self.arguments.mlir_elide_resource_strings_if_larger,
            pretty_debug_info=self.arguments.mlir_pretty_debuginfo,
            use_name_loc_as_prefix=self.arguments.mlir_use_nameloc_as_prefix,
            skip_regions=self.arguments.mlir_print_skip_regions,
            print_generic_op_form=self.arguments.mlir_print_op_generic,
            enable_debug_info=self.arguments.mlir_print_debuginfo,
            use_local_scope=self.arguments.mlir_print_local_scope,
        )
        return text.rstrip("\n") + "\n"


def _report_timing(seconds: dict[str, float], slowest_first: bool) -> None:
    if slowest_first:
        seconds = dict(sorted(seconds.items(), key=lambda item: -item[1]))
    total, rule = sum(seconds.values()), f"==={'-' * 73}==="
    lines = [rule, "... Execution time report ...".center(79), rule, f"  Total Execution Time: {total:.4f} seconds"]
    lines += ["", "  ----Wall Time----  ----Name----"]
    lines += [
        f"  {each:8.4f} ({each / (total or 1):6.1%})  {name}" for name, each in (seconds | {"Total": total}).items()
    ]
    print("\n".join(lines), file=sys.stderr)
