"""What the machine can do at best: a mode's instruction on registers alone, and reading bytes with no arithmetic.

The instruction is the one that gemmc's vector kernels use for the mode, so AMX can pass the limit.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gemmc.arrays.pages import empty_on_huge_pages
from gemmc.lowering.translating import translate
from gemmc.machine import jit
from gemmc.machine.targets import resolve_target
from gemmc.passes.abi.lower_to_llvm import LowerToLLVM
from gemmc.passes.ir.annotations import set_target
from gemmc.passes.ir.buffers import load_vector, memref_at, pointer_type, reinterpret
from gemmc.passes.ir.index import Index, loop, values
from gemmc.passes.ir.mlir import arith, context, func, ir, memref, vector
from gemmc.passes.ir.scalars import constant, element_of, integer_type
from gemmc.passes.machine.formats import FORMATS
from gemmc.passes.machine.instructions import INSTRUCTIONS
from gemmc.passes.vector.products import multiply_accumulate
from gemmc.runtime.native import native_symbols
from gemmc.runtime.preparation import call

_TRIPS = 500_000
_LINE = 64
_STREAMS = 4  # for each thread; more gain nothing
_LEAST_READ = 32 << 20  # bytes in a call, so that starting the threads does not count


class Probe(NamedTuple):
    run: Callable[[], object]
    amount: int  # of multiply-accumulates or of bytes, in one run


@functools.cache
def arithmetic(lhs: str, rhs: str, threads: int) -> Probe:
    listed = map(INSTRUCTIONS.__getitem__, resolve_target("host", threads).instructions)
    instruction = next(each for each in listed if (lhs, rhs) in each.accepts and not each.on_tiles)
    formats, chains = (FORMATS[lhs], FORMATS[rhs]), instruction.registers * 3 // 4

    def emit(own: ir.Value) -> None:
        operand, sum = ir.Type.parse(instruction.operand), ir.Type.parse(instruction.accumulator)
        sum = integer_type(16) if instruction.widening else sum
        *sums, weights = (load_vector(own, [_LINE * place], 4 * instruction.lanes) for place in range(chains + 1))
        with loop(0, _TRIPS, carried=[reinterpret(each, sum) for each in sums]) as trips:
            # Each sum is a factor too, or a product that is made apart from its add would be made once.
            trips.carried = [
                multiply_accumulate(
                    instruction, formats, reinterpret(each, operand), reinterpret(weights, operand), each
                )
                for each in trips.carried
            ]
        for place, total in enumerate(trips.carried):
            vector.store(reinterpret(total, element_of(own)), own, values([_LINE * place]))

    run = _on_threads(emit, _LINE * (chains + 1), threads)
    return Probe(run, threads * _TRIPS * chains * instruction.lanes * instruction.group)


@functools.lru_cache(2)
def memory(size: int, threads: int) -> Probe:
    """Reads `size` bytes again and again, from whichever cache they fit."""
    stream = max(size // (threads * _STREAMS * _LINE), 1) * _LINE
    sweeps = max(_LEAST_READ // size, 1)

    def emit(own: ir.Value) -> None:
        with loop(0, sweeps), loop(0, stream, _LINE, [constant(ir.VectorType.get([16], element_of(own)), 0)]) as lines:
            for start in range(0, _STREAMS * stream, stream):
                lines.carried = [arith.ori(lines.carried[0], load_vector(own, [lines.index + start], 16))]
            vector.store(lines.carried[0], own, values([_STREAMS * stream]))

    return Probe(_on_threads(emit, _STREAMS * stream + 2 * _LINE, threads), threads * _STREAMS * stream * sweeps)


def _on_threads(emit: Callable[[ir.Value], None], size: int, threads: int) -> Callable[[], object]:
    """`emit` writes a task, given that thread's own `size` bytes of zeros."""
    target, size = resolve_target("host", threads), -(-size // (2 * _LINE)) * 2 * _LINE
    with context():
        module = ir.Module.create()
        set_target(module, target)
        with ir.InsertionPoint(module.body):
            task = func.FuncOp("task", ([pointer_type(), ir.IndexType.get()], []))
        with ir.InsertionPoint(task.add_entry_block()):
            type = ir.MemRefType.get([threads * size], integer_type(8))
            whole, start = memref_at(task.arguments[0], [Index(threads * size)], type), Index(task.arguments[1]) * size
            emit(memref.view(ir.MemRefType.get([size], integer_type(8)), whole, start.value, []))
            func.ReturnOp([])
        LowerToLLVM().run(module)
        library = jit.link(jit.object_code(translate(module), target.features), ["task"])
    zeros = empty_on_huge_pages((threads * size,), np.dtype(np.uint8))
    zeros.fill(0)  # pages that were never written are all the same one

    def run() -> int:
        return call(native_symbols()["gemmc_parallel_for"], [library["task"], zeros.ctypes.data, threads])

    return run
