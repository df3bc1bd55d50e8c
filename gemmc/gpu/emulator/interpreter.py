"""Reads a kernel once into Python functions, and runs those for all the threads of a few blocks at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...arrays.conversion import Array
from ...passes.gpu.ir.launches import frame_of
from ...passes.gpu.machine.machines import Gpu
from ...passes.ir.buffers import descriptor_fields
from ...passes.ir.mlir import func, ir, name_of, refuse, scf
from .arithmetic import dtype_of, function_of, uniform
from .instructions import Action, Machine, filled_in, instruction_of
from .memory import MemRef, SharedMemory
from .threads import Fault, Threads

_THREADS_AT_ONCE = 8192

Values = dict[int, Any]  # by the number of each SSA value
Routine = Callable[[Machine, Values, Sequence[Any]], list[Any]]  # from a block's arguments to what it yields


class InterpretedKernel:
    def __init__(self, function: func.FuncOp, gpu: Gpu) -> None:
        self.frame, self.lanes = frame_of(function), gpu.lanes
        self.parameters = [
            (dtype_of(type), descriptor_fields(type)) if isinstance(type, ir.MemRefType) else None
            for type in function.type.inputs
        ]
        self.body = _Translator(gpu).block(function.entry_block)[0]

    def launch(self, blocks: int, words: Sequence[Array | int]) -> None:
        remaining = [word if isinstance(word, np.ndarray) else uniform(word) for word in words]
        arguments = [remaining.pop(0) if each is None else _view(*each, remaining) for each in self.parameters]
        step = _THREADS_AT_ONCE // self.frame.threads
        for first in range(0, blocks, step):
            threads = Threads(range(first, min(first + step, blocks)), self.frame.threads, self.lanes)
            try:
                with np.errstate(all="ignore"):
                    self.body(Machine(threads, SharedMemory(threads, self.frame.shared_bytes)), {}, arguments)
            except Fault as fault:
                raise Fault(f"in the kernel {self.frame.name}, {fault}") from None


def _view(dtype: np.dtype[Any], fields: list[int], words: list[Array]) -> MemRef:
    memory = words.pop(0)
    offset, *rest = filled_in(fields, words)
    elements = memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)
    return MemRef(elements, offset, rest[: len(rest) // 2], rest[len(rest) // 2 :])


class _Translator:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.numbers: dict[ir.Value, int] = {}

    def _numbered(self, values: Sequence[ir.Value]) -> list[int]:
        return [self.numbers.setdefault(value, len(self.numbers)) for value in values]

    def block(self, block: ir.Block) -> tuple[Routine, set[int]]:
        """Returns a function that runs the block, and the numbers of the values that it uses from outside."""
        arguments, (*ops, end) = self._numbered(block.arguments), block.operations
        read = [(*self._op(op), self._numbered(op.operands), self._numbered(op.results)) for op in ops]
        yielded = self._numbered(end.operands)
        own = {number for *_, results in read for number in results}
        # Each value is dropped after its last use, or an unrolled kernel would hold thousands.
        steps, live = [], set(yielded)
        for run, inside, operands, results in reversed(read):
            steps.append((run, operands, results, list(own & {*operands, *inside, *results} - live)))
            live.update(operands, inside)
        steps.reverse()

        def body(machine: Machine, values: Values, given: Sequence[Any]) -> list[Any]:
            values.update(zip(arguments, given, strict=True))
            for run, operands, results, dead in steps:
                values.update(zip(results, run(machine, values, [values[at] for at in operands]) or (), strict=True))
                for number in dead:
                    del values[number]
            return [values[number] for number in yielded]

        return body, live - own - set(arguments)

    def _op(self, op: ir.OpView) -> tuple[Routine, set[int]]:
        if isinstance(op, scf.ForOp | scf.IfOp):
            read = [self.block(block) for region in op.regions for block in region.blocks]
            control = _loop if isinstance(op, scf.ForOp) else _branch
            return control(*(body for body, _ in read)), {number for _, used in read for number in used}
        if function := function_of(op):
            return lambda machine, values, operands: function(*operands), set()
        instruction: Action | None = instruction_of(op, self.gpu)
        if instruction is None:
            raise refuse(op, f"cannot be emulated: the emulator has no {name_of(op)}")
        return lambda machine, values, operands: list(instruction(machine, *operands) or ()), set()


def _where(condition: Array, body: Routine, machine: Machine, values: Values, given: Sequence[Any]) -> list[Any] | None:
    """Runs `body` for the active threads of which the condition holds. Returns None if there are none."""
    outer = machine.threads.active
    if not (inner := outer if condition.all() else outer & condition).any():
        return None
    machine.threads.active = inner
    results = body(machine, values, given)
    machine.threads.active = outer
    return results


def _merged(condition: Array, if_true: list[Any], if_false: list[Any]) -> list[Any]:
    return if_true if condition.all() else [np.where(condition, *pair) for pair in zip(if_true, if_false, strict=True)]


def _loop(body: Routine) -> Routine:
    def loop(machine: Machine, values: Values, operands: Sequence[Any]) -> list[Any]:
        counter, stop, step, *carried = operands
        while (results := _where(goes_on := counter < stop, body, machine, values, [counter, *carried])) is not None:
            counter, carried = counter + step, _merged(goes_on, results, carried)
        return carried

    return loop


def _branch(then: Routine, otherwise: Routine = lambda *_: []) -> Routine:
    def branch(machine: Machine, values: Values, operands: Sequence[Any]) -> list[Any]:
        [condition] = operands
        taken, other = _where(condition, then, machine, values, []), _where(~condition, otherwise, machine, values, [])
        return _merged(condition, taken, other) if taken and other else taken or other or []

    return branch
