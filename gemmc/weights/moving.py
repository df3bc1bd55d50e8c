"""Compiles a copy of codes from one placement to another. It moves whole words, and never looks at a code's value.

Bits that travel the same distance travel together. So a word of Q4_K's codes, say, takes two loads and two masks.
"""

import ctypes
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from llvmlite import ir

from ..machine import jit
from ..storage.cache import cached
from .placement import Placement

# Takes the source and the starts of its rows, the same two for the target, and the counts of rows and of periods.
Mover = Callable[[int, int, int, int, int, int], None]

_ROWS_TOGETHER = 64  # which go along K side by side, so that a panel's lines are filled while they are in L1
_UNROLLED = 64  # codes
_I8, _I64, _POINTER = ir.IntType(8), ir.IntType(64), ir.PointerType()


def period_of_move(source: Placement, target: Placement, k: int) -> int:
    """Returns how many codes of a row of k are moved in each trip."""
    least = math.lcm(source.period, target.period)
    return unrolled if k % (unrolled := math.lcm(least, _UNROLLED)) == 0 else least


@functools.lru_cache(256)
def mover(source: Placement, target: Placement, period: int) -> Mover:
    """Returns the machine code. It writes each byte of the target that holds any of a code."""
    code = cached(
        ("mover", source, target, period),
        lambda: jit.glue_code(_llvm_ir(source.repeated(period), target.repeated(period))),
    )
    library = jit.link(code, ["move"])
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(library["move"])
    vars(function)["library"] = library
    return function


def _llvm_ir(source: Placement, target: Placement) -> str:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER] * 4 + [_I64] * 2), "move")
    (old, old_starts, new, new_starts, rows, periods), b = function.args, ir.IRBuilder(function.append_basic_block())

    def place(base: ir.Value, starts: ir.Value, row: ir.Value, period: ir.Value, stride: int) -> ir.Value:
        start = b.load(b.gep(starts, [row], source_etype=_I64), typ=_I64)
        return b.gep(base, [b.add(start, b.mul(period, _I64(stride)))], source_etype=_I8)

    for top in _loop(b, _I64(0), rows, _ROWS_TOGETHER):
        bottom = b.add(top, _I64(_ROWS_TOGETHER))
        bottom = b.select(b.icmp_unsigned("<", bottom, rows), bottom, rows)
        for period in _loop(b, _I64(0), periods, 1):
            for row in _loop(b, top, bottom, 1):
                places = (
                    place(old, old_starts, row, period, source.stride),
                    place(new, new_starts, row, period, target.stride),
                )
                _move_period(b, source, target, *places)
    b.ret_void()
    return str(module)


def _loop(b: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
    """Emits a loop of at least one trip round what is emitted while it has yielded its counter."""
    before, body = b.block, b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    counter = b.phi(_I64)
    yield counter
    following, after = b.add(counter, _I64(step)), b.append_basic_block()
    counter.add_incoming(start, before)
    counter.add_incoming(following, b.block)
    b.cbranch(b.icmp_unsigned("<", following, stop), body, after)
    b.position_at_end(after)


def _move_period(b: ir.IRBuilder, source: Placement, target: Placement, old: ir.Value, new: ir.Value) -> None:
    origins = dict(zip(itertools.chain(*target.addresses), itertools.chain(*source.addresses), strict=True))
    inverted = {code[-1] for code in target.addresses} if source.is_flipped != target.is_flipped else set()
    for first, length in _words(sorted({bit // 8 for bit in origins})):
        bits, by_distance = range(8 * first, 8 * (first + length)), defaultdict[int, list[int]](list)
        for bit in (bit for bit in bits if bit in origins):
            by_distance[origins[bit] - bit + bits.start].append(bit - bits.start)
        word = _I64(sum(1 << bit - bits.start for bit in bits if bit in inverted))
        for distance, places in by_distance.items():
            word = b.xor(word, b.and_(_window(b, old, distance, places), _I64(sum(1 << at for at in places))))
        b.store(b.trunc(word, ir.IntType(8 * length)), b.gep(new, [_I64(first)], source_etype=_I8), align=1)


def _words(octets: list[int]) -> Iterator[tuple[int, int]]:
    """Cuts each run of neighbouring bytes into words. Yields where each starts, and its length."""
    for _, run in itertools.groupby(enumerate(octets), lambda pair: pair[1] - pair[0]):
        first, *others = (octet for _, octet in run)
        stop = first + 1 + len(others)
        yield from ((start, min(4, stop - start)) for start in range(first, stop, 4))


def _window(b: ir.IRBuilder, old: ir.Value, distance: int, places: list[int]) -> ir.Value:
    """Emits the source's bits from `distance` on. It reads only the bytes that those `places` need."""
    first, last = (distance + places[0]) // 8, (distance + places[-1]) // 8
    loaded = b.load(b.gep(old, [_I64(first)], source_etype=_I8), align=1, typ=ir.IntType(8 * (last - first + 1)))
    shift = distance - 8 * first
    return (b.lshr if shift > 0 else b.shl)(b.zext(loaded, _I64), _I64(abs(shift)))
