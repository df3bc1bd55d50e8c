"""Generates one entry point for several layers that run in turn, with what passes between them in the workspace."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir

from ..arrays.dtypes import numpy_dtype
from ..passes.core.signature import WORKSPACE_SUFFIX, Signature
from ..passes.core.sizes import Size, evaluate, product
from .entry import I64, POINTER, VOID, EntryEmitter, entry_of
from .executable import Executable

_ALIGNMENT = 64
_LEAST_FOR_A_TEAM = 4 << 20  # bytes of weights


class Link(NamedTuple):
    executable: Executable
    # For each input and output: its position among the call's addresses, None for a size, or any other name for a
    # tensor that only passes from one link to others.
    tensors: Sequence[int | Hashable | None]
    sizes: Sequence[str]  # the call's names for the layer's own


class _Step(NamedTuple):
    signature: Signature
    tensors: tuple[tuple[str, int] | None, ...]  # "address" or "buffer", with its number
    sizes: tuple[int, ...]


def chain_entry(links: Sequence[Link], count: int, sizes: Sequence[str]) -> Callable[..., Any]:
    """Returns `enter(*addresses, *sizes)`, for so many addresses. It checks nothing."""
    last = {each: number for number, link in enumerate(links) for each in link.tensors}
    steps, symbols, buffers, held = (
        list[_Step](),
        dict(links[0].executable.symbols),
        list[tuple[Size, int]](),
        dict[Hashable, int](),
    )
    for number, (executable, tensors, names) in enumerate(links):
        signature = executable.signature
        for each, argument in zip(
            tensors, (*signature.with_role("input"), *signature.with_role("output")), strict=True
        ):
            if not isinstance(each, int | None) and each not in held:
                size = product(argument.shape) * numpy_dtype(argument.dtype).itemsize
                spare = [at for at, (other, until) in enumerate(buffers) if other == size and until < number]
                held[each] = at = spare[0] if spare else len(buffers)
                buffers[at : at + 1] = [(size, last[each])]
        places = (
            each if each is None else ("address", each) if isinstance(each, int) else ("buffer", held[each])
            for each in tensors
        )
        steps.append(_Step(signature, tuple(places), tuple(map(sizes.index, names))))
        own = signature.name, signature.name + WORKSPACE_SUFFIX, "constants"
        symbols |= {f"{name}.{number}": executable.symbols[name] for name in own}
    faults = tuple(fault for step in steps for fault in step.signature.faults)
    plan = steps, [size for size, _ in buffers], count, list(sizes), _team_for([link.executable for link in links])
    return entry_of(
        ("chain", *plan), lambda: _ChainEmitter(Signature("chain", ())).emit_chain(*plan), symbols, faults, links
    )


def _team_for(layers: Sequence[Executable]) -> int:
    """Returns the threads to take for the whole call. One layer has too few parallel-fors, and small ones have none."""
    weight_bytes = sum(each.nbytes for layer in layers for each in layer.constants)
    return max(layer.threads for layer in layers) if len(layers) > 1 and weight_bytes >= _LEAST_FOR_A_TEAM else 1


class _Number(NamedTuple):
    """Lets `evaluate` compute a size in LLVM."""

    builder: ir.IRBuilder
    value: ir.Value

    def __add__(self, other: Any) -> "_Number":
        return self._replace(value=self.builder.add(self.value, other.value))

    def __sub__(self, other: Any) -> "_Number":
        return self._replace(value=self.builder.sub(self.value, other.value))

    def __mul__(self, other: Any) -> "_Number":
        return self._replace(value=self.builder.mul(self.value, other.value))

    def __floordiv__(self, other: Any) -> "_Number":
        return self._replace(value=self.builder.udiv(self.value, other.value))


class _ChainEmitter(EntryEmitter):
    """The steps are a function of their own, so that they can run as a team's leader. It takes a table of words."""

    def emit_chain(
        self, steps: Sequence[_Step], buffers: Sequence[Size], count: int, names: Sequence[str], team: int
    ) -> str:
        b, arguments = self.b, self.function.args[1]
        words = [self._field(arguments, 8 * position) for position in range(count + len(names))]
        addresses = [self._call("PyLong_AsVoidPtr", POINTER, word) for word in words[:count]]
        sizes = [self._call("PyLong_AsLongLong", I64, word) for word in words[count:]]
        known, starts = {name: _Number(b, size) for name, size in zip(names, sizes, strict=True)}, [I64(0)]
        for size in buffers:
            end = b.add(starts[-1], evaluate(size, known, lambda number: _Number(b, I64(number))).value)
            starts.append(b.and_(b.add(end, I64(_ALIGNMENT - 1)), I64(-_ALIGNMENT)))
        needs = (
            self._call(f"{step.signature.name}{WORKSPACE_SUFFIX}.{number}", I64, *(sizes[at] for at in step.sizes))
            for number, step in enumerate(steps)
        )
        most = reduce(lambda one, other: b.select(b.icmp_unsigned(">", one, other), one, other), list(needs))
        table = b.alloca(I64, 1 + len(words) + len(starts))
        result = self._new_reference(self._symbol("None"))
        whole = self._unless_null(
            self._call("gemmc_acquire_workspace", POINTER, b.add(b.add(starts[-1], most), I64(1))), result
        )
        *inner, workspace = (b.add(b.ptrtoint(whole, I64), start) for start in starts)
        given = [I64(0), workspace, *sizes, *(b.ptrtoint(each, I64) for each in addresses), *inner]  # from no fault on
        for position, word in enumerate(given):
            b.store(word, b.gep(table, [I64(position)], source_etype=I64))
        leader, state = self._emit_steps(steps, len(names), count, team), self._call("PyEval_SaveThread", POINTER)
        if team > 1:
            self._call("gemmc_run_with_team", VOID, leader, table, I64(team), self._symbol("gemmc_parallel_for"))
        else:
            b.call(leader, [table])
        self._finish(whole, state, b.load(table, typ=I64), result)
        return str(self.module)

    def _emit_steps(self, steps: Sequence[_Step], sizes: int, addresses: int, team: int) -> ir.Function:
        """Emits the function that runs the steps, and stops at the first fault."""
        function = ir.Function(self.module, ir.FunctionType(VOID, [POINTER]), "steps")
        function.linkage, [words] = "internal", function.args
        outer, self.b = self.b, (b := ir.IRBuilder(function.append_basic_block()))
        table, earlier = b.alloca(POINTER, max(len(step.tensors) for step in steps)), 0
        starts = {"workspace": 1, "size": 2, "address": 2 + sizes, "buffer": 2 + sizes + addresses}

        def word(kind: str, number: int = 0) -> ir.Value:
            return self._field(words, 8 * (starts[kind] + number), I64 if kind == "size" else POINTER)

        parallel_for = self._symbol("gemmc_team_parallel_for" if team > 1 else "gemmc_parallel_for")
        for number, (signature, tensors, own) in enumerate(steps):
            for position, place in enumerate(tensors):
                b.store(word(*place) if place else POINTER(None), b.gep(table, [I64(position)], source_etype=POINTER))
            given = table, self._symbol(f"constants.{number}"), *(word("size", at) for at in own), word("workspace")
            fault = self._call(f"{signature.name}.{number}", I64 if signature.faults else VOID, *given, parallel_for)
            if signature.faults:
                with b.if_then(b.icmp_unsigned("!=", fault, I64(0)), likely=False):
                    b.store(b.add(fault, I64(earlier)), words)
                    b.ret_void()
                earlier += len(signature.faults)
        b.ret_void()
        self.b = outer
        return function
