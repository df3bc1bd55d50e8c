"""How a micro-kernel's loop over K fetches weights before they are needed.

    scf.for %stretch, by %tiles {
      memref.prefetch a few lines of the weights that come next
      scf.for %k in the stretch { vector.load %panel[%k] }
    }

Otherwise the first row tile waits for memory and the others leave it idle, and a few dozen rows
cost the sum of the two times, not the greater. Each line is asked for once, since a redundant
prefetch costs as much as a load. A trip that is a whole block has slots to spare for that, and too few
trips to pay for a second loop, so it has a few prefetches of its own.

A single tile that reads several streams leaves them to the hardware. With one stream, too few misses are
in flight, so each line also asks for one a little way ahead. A full tile does so behind a branch, if it is alone.

A prefetch past the end of the weights is harmless.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from ..core.integers import ceildiv
from ..dialect.micro_kernel import Ahead
from ..ir.buffers import INTO_L1, INTO_L2, LINE_BYTES
from ..ir.index import Index, IndexLike, Loop, loop, select, values
from ..ir.mlir import arith, before, find_all, ir, memref, scf, terminator, vector
from ..ir.scalars import bytes_of, element_of

# With more row tiles than this only the last ones prefetch, so that the lines are not evicted before their use.
_MOST_TILES = 16
_MOST_UNROLLED = 16
_LEAST_BURST = 8  # lines; with fewer, a stretch is so short that starting it is much of its time


def fetching_loop(
    stop: Index, step: int, carried: Sequence[ir.Value], ahead: Ahead | None, per_trip: int, streams: int, fewest: int
) -> AbstractContextManager[Loop]:
    """Emits a loop that reads `per_trip` elements of a panel in each trip, and fetches its share of `ahead`.

    It does that at so many places at once. Told the `fewest` tiles that must do for all of it, it gives each trip
    prefetches of its own.
    """
    if ahead is None or 1 in ((stop // step).static, ahead.tiles.static):
        return loop(0, stop, step, carried)
    weights, tile, tiles = ahead
    sharers = tiles.min(_MOST_TILES)
    takes_part = arith.andi(Index(2).at_most(tiles), tiles.at_most(tile + sharers))
    share = _Share(weights, per_trip, streams, sharers, takes_part, tile + sharers - tiles)
    return _in_each_trip(stop, step, carried, share, fewest) if fewest else _in_stretches(stop, step, carried, share)


class _Share(NamedTuple):
    """A tile's part in fetching some weights."""

    weights: ir.Value
    per_trip: int
    streams: int
    sharers: Index
    takes_part: ir.Value
    number: Index  # among the sharers, if it is one


@contextmanager
def _in_each_trip(stop: Index, step: int, carried: Sequence[ir.Value], share: _Share, fewest: int) -> Iterator[Loop]:
    """A trip asks for as many lines as the fewest sharers need. More move on more slowly, and repeat themselves."""
    weights, per_trip, streams, sharers, takes_part, number = share
    line, trips = LINE_BYTES // bytes_of(element_of(weights)), stop // step
    streams = min(streams, ceildiv(per_trip, fewest * line))
    of_a_stream = per_trip // streams
    pace = select(takes_part, Index(of_a_stream).ceildiv(sharers), 0)
    start = number * trips * pace
    with loop(0, stop, step, carried) as main:
        here = start + main.index // step * pace
        for stream, offset in itertools.product(range(streams), range(0, ceildiv(of_a_stream, fewest), line)):
            memref.prefetch(weights, values([here + (trips * (stream * of_a_stream) + offset)]), False, INTO_L2, True)
        yield main


@contextmanager
def _in_stretches(stop: Index, step: int, carried: Sequence[ir.Value], share: _Share) -> Iterator[Loop]:
    weights, per_trip, streams, sharers, takes_part, number = share
    together = ceildiv(_LEAST_BURST * LINE_BYTES // bytes_of(element_of(weights)), per_trip)
    burst, trips = together * per_trip, stop // step
    length = select(takes_part, sharers * together, trips.max(1))
    stretches = trips.ceildiv(length)
    start = select(takes_part, number * stretches * burst, 0)
    with loop(0, stretches, carried=carried) as stretch:
        for stream in range(streams):
            _ask_for(weights, start + (stretch.index + stretches * stream) * (burst // streams), burst // streams)
        first = stretch.index * length
        with loop(first * step, (first + length).min(trips) * step, step, stretch.carried) as inner:
            yield inner
        stretch.carried = inner.carried
    inner.carried = stretch.carried


def fetcher(ahead: Ahead, trips: Index, per_trip: int, passes: IndexLike) -> Callable[..., None]:
    """Returns what emits an even share of the prefetches of `ahead`, for a tile that makes passes of long trips."""
    weights, tile, tiles = ahead
    line = LINE_BYTES // bytes_of(element_of(weights))
    each, lines = Index(per_trip).ceildiv(tiles * passes * line), (trips * per_trip).ceildiv(line)

    def fetch(trip: Index, number: IndexLike = 0, count: int = 1) -> None:
        """Emits the share of `count` trips from that one on, in the pass of that number."""
        first = ((tile * passes + number) * trips + trip) * each
        with loop(first, (first + each * count).min(lines)) as lines_ahead:
            memref.prefetch(weights, values([lines_ahead.index * line]), False, INTO_L2, True)

    return fetch


def run_ahead(
    k_loop: ir.OpView, panel: ir.Value, distance: int, locality: int = INTO_L1, only_if: ir.Value | None = None
) -> None:
    """Makes the loop ask, for each line of `panel` that it loads, for the one `distance` bytes further on."""
    size = bytes_of(element_of(panel))
    loaded: Counter[ir.Block] = Counter()  # bytes, in one trip of each loop
    guards: dict[ir.Block, scf.IfOp] = {}  # one branch for all of a trip's lines
    for load in (load for load in find_all(k_loop, vector.LoadOp) if load.base == panel):
        (*outer, column), trip = map(Index, load.indices), load.operation.block
        if loaded[trip] % LINE_BYTES < (length := load.result.type.shape[0] * size):
            if only_if is not None and trip not in guards:
                guards[trip] = _guard_at_end(trip, only_if)
            with before(terminator(guards[trip]) if trip in guards else load):
                memref.prefetch(panel, values([*outer, column + distance // size]), False, locality, True)
        loaded[trip] += length


def _guard_at_end(block: ir.Block, condition: ir.Value) -> scf.IfOp:
    with ir.InsertionPoint.at_block_terminator(block):
        guard = scf.IfOp(condition)
    with ir.InsertionPoint(guard.then_block):
        scf.YieldOp([])
    return guard


def _ask_for(weights: ir.Value, first: Index, elements: int) -> None:
    line = LINE_BYTES // bytes_of(element_of(weights))
    burst = min(elements, _MOST_UNROLLED * line)
    with loop(0, elements, burst) as bursts:
        for offset in range(0, burst, line):
            memref.prefetch(weights, values([first + bursts.index + offset]), False, INTO_L2, True)
