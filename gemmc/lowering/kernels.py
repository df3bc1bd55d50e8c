"""Finishes a module whose kernels are functions: each is compiled by itself, side by side, or found in the cache."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..machine import jit
from ..machine.host import default_threads
from ..passes.abi.time_kernels import number_of
from ..passes.core.errors import InternalError
from ..passes.core.remarks import Remark
from ..passes.core.signature import GEMMS, KERNEL, LAYER
from ..passes.ir.annotations import target_of
from ..passes.ir.attributes import is_marked, mark, read_attribute
from ..passes.ir.base import collect_remarks
from ..passes.ir.mlir import before, find_all, func, functions, ir
from ..passes.ir.outlining import text_of
from ..passes.machine.choices import TUNED
from ..passes.pipeline import FOR_EACH_KERNEL, internal_error, run_passes
from ..process.background import Background
from ..runtime.program import Program
from ..storage.cache import look_up, store
from .kernel_facts import facts_of
from .translating import program_of, translate

_MOST_THREADS = 8  # the passes feed LLVM from one thread, so more would only wait


class MachineCode(NamedTuple):
    program: Program
    code: tuple[bytes, ...]
    remarks: list[Remark]


class _Kernel(NamedTuple):
    llvm_ir: str
    code: bytes
    remarks: list[Remark]  # with its GEMMs numbered from 0


def compile_kernels(module: ir.Module, entry: str = LAYER) -> MachineCode:
    """Compiles what `extract-kernels` leaves. While LLVM works on one kernel, the passes lower the next."""
    calls = [(op.callee.value, read_attribute(op, GEMMS, ())) for op in find_all(module, func.CallOp)]
    pieces = _take_out_kernels(module)
    texts = {name: text_of(piece) for name, piece in pieces.items()}
    facts = tuple((number_of(name), facts_of(piece)) for name, piece in pieces.items())
    kernels: dict[str, _Kernel] = {name: found for name in texts if (found := look_up(("kernel", texts[name])))}
    with Background(min(default_threads() + 1, _MOST_THREADS)) as background:

        def start(kind: str, longest_first: bool) -> dict[str, Future[_Kernel]]:
            missing = [name for name in texts if name.startswith(kind) and name not in kernels]
            missing.sort(key=lambda name: len(texts[name]), reverse=longest_first)
            return {name: background.start(_lower(pieces.pop(name), texts[name])) for name in missing}

        # The long ones in the middle, so that LLVM starts soon and the last to finish is short.
        pending = start("gemm", longest_first=False)
        run_passes(module, FOR_EACH_KERNEL)
        program = program_of(module, entry)
        caller = background.start(partial(jit.object_code, program.llvm_ir[0], program.target.features))
        pending |= start("rows", longest_first=True)
        kernels, code = {name: kernels.get(name) or pending[name].result() for name in texts}, caller.result()
    remarks = [_in_graph(each, gemms) for name, gemms in calls if name in kernels for each in kernels[name].remarks]
    llvm_ir = *program.llvm_ir, *(each.llvm_ir for each in kernels.values())
    whole = replace(program, llvm_ir=llvm_ir, kernels=facts)
    return MachineCode(whole, (code, *(each.code for each in kernels.values())), remarks)


def _in_graph(remark: Remark, gemms: tuple[int, ...]) -> Remark:
    """Gives a kernel's remark the graph's number for its GEMM, or none if it is not about one."""
    return remark._replace(gemm=dict[int | None, int](enumerate(gemms)).get(remark.gemm))


def _take_out_kernels(module: ir.Module) -> dict[str, ir.Module]:
    """Moves each kernel to a module of its own, and leaves its declaration."""
    pieces = {}
    for function in (each for each in functions(module) if is_marked(each, KERNEL)):
        with before(function):
            mark(func.FuncOp(function.sym_name.value, function.type, visibility="private"), KERNEL)
        piece = pieces[function.sym_name.value] = ir.Module.create()
        for name in set(module.operation.attributes) - {TUNED}:
            piece.operation.attributes[name] = module.operation.attributes[name]
        piece.body.append(function)
    return pieces


def _lower(piece: ir.Module, text: str) -> Callable[[], _Kernel]:
    """Runs the passes on a kernel. Returns the rest of its compile, which needs no MLIR and may run in any thread."""
    with collect_remarks() as remarks:
        run_passes(piece, FOR_EACH_KERNEL)
    llvm_ir, features = translate(piece, is_lowered=True), target_of(piece).features

    def finish() -> _Kernel:
        try:
            kernel = _Kernel(llvm_ir, jit.object_code(llvm_ir, features), remarks)
        except InternalError as fault:
            flags = *(f"--{step}" for step in FOR_EACH_KERNEL), "--emit=asm"
            raise internal_error("LLVM", fault, text, flags) from fault
        store(("kernel", text), kernel)
        return kernel

    return finish
