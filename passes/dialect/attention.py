"""`gemmc.attention`: a product, a softmax and another product, on tensors or on memrefs.

    q(d)        = query(head..., member, query, d)
    scores(key) = score(head..., member, query, key, sum over d of q(d) * k(key, d))
    result(d)   = sum over the keys in the band of softmax(scores)(key) * v(key, d)

That is for each query of each member of each head's group. The members share the head's keys and values. If `query`
yields several elements, they are those at `d` in as many equal pieces of the row, as in the two halves of a rotation.

The operands are flat, and each has a place: where it starts, and how far it moves for each of those loops. So a cache,
a slice of a joined projection and a transposed result are all read or written where they lie.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from ..core.limits import MAX_DIMENSION
from ..ir.index import Index, values
from ..ir.lookups import all_of
from ..ir.mlir import arith, find_all, ir
from ..ir.scalars import constant, element_of, type_of
from ..ir.structured import Body
from .base import Op, Readers, body_in, fill_region, region_faults

BAND = "gemmc.band"  # on the elementwise op of a graph that masks the keys outside one


class Band(NamedTuple):
    """How many keys a query sees on each side of its own, or None for all. The last query's own key is the last."""

    behind: int | None = None
    ahead: int | None = None

    def to_fields(self) -> dict[str, int]:
        return {name: count for name, count in self._asdict().items() if count is not None}

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        if not all(isinstance(count, int) and 0 <= count <= MAX_DIMENSION for count in fields.values()):
            raise ValueError("a band's sides must be counts of keys")
        return cls(**fields)

    def first_key(self, query: Index, queries: Index, keys: Index) -> Index:
        return Index(0) if self.behind is None else (query + keys).less(queries + self.behind)

    def stop_key(self, query: Index, queries: Index, keys: Index) -> Index:
        return keys if self.ahead is None else (query + keys + (1 + self.ahead)).less(queries).min(keys)

    def holds(self, query: Index, key: Index, queries: Index, keys: Index) -> ir.Value:
        return all_of(
            [self.first_key(query, queries, keys).at_most(key), (key + 1).at_most(self.stop_key(query, queries, keys))]
        )


class Placed(NamedTuple):
    """Rows that are contiguous, in a flat tensor."""

    flat: ir.Value
    offset: Index
    strides: tuple[Index, ...]  # for each loop of the heads, for a member of the group, and for a row

    def start(self, position: Sequence[Index]) -> Index:
        return sum((index * stride for index, stride in zip(position, self.strides, strict=False)), self.offset)


class AttentionOp(Op):
    OPERATION_NAME = "gemmc.attention"
    OPERANDS = "k", "v", "sizes*", "places*", "outputs*"
    OPTIONAL: ClassVar[Readers] = {
        "band": Band.from_fields,
        "zeroes_empty_rows": lambda _: True,
        "rounds": lambda _: True,
    }
    REGIONS = "query", "score"

    @property
    def pieces(self) -> list[ir.Type]:
        """The types that its query yields."""
        return [each.type for each in list(self.query.blocks[0].operations)[-1].operands]

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        self.read()
        tensors, results = [self.k, self.v, *self.outputs], [each.type for each in self.results]
        kind = ir.RankedTensorType if results else ir.MemRefType
        if not all(
            isinstance(each.type, kind) and each.type.rank == 1 and isinstance(element_of(each), ir.FloatType)
            for each in tensors
        ):
            yield "must have flat tensors of floats and a result, or flat memrefs and no result"
        if len(self.outputs) != 1 or results not in ([], [self.outputs[0].type]):
            yield "must have one output and, on tensors, a result of the same type"
        count = len(self.sizes) - 3
        if (
            count < 2
            or len(self.places) != 3 * (count + 1)
            or any(str(x.type) != "index" for x in (*self.sizes, *self.places))
        ):
            yield "needs indices: five sizes after the heads', and an offset and strides for each of its three tensors"
        if not Index(self.sizes[-5]).static or not all(len(each.blocks) for each in self.regions):
            yield "needs a group of a static size, a query and a score"
        indices, pieces = [ir.IndexType.get()] * (count + 1), self.pieces
        yield from region_faults("query", self.query, indices, pieces[:1] * len(pieces) or None)
        if not isinstance(pieces[0], ir.FloatType) or not Index(self.sizes[-2]).is_multiple_of(len(pieces)):
            yield "needs its query to yield floats, one for each of some equal pieces of a row"
        yield from region_faults("score", self.score, [*indices, type_of("f32")], [type_of("f32")])


@dataclass(frozen=True, eq=False)
class Attention:
    query: Body
    k: Placed
    v: Placed
    result: Placed
    heads: tuple[Index, ...]  # the loops that have keys of their own, the batch among them
    group: int
    queries: Index
    keys: Index
    depth: Index  # of a query and a key
    width: Index  # of a value
    score: Body
    band: Band | None = None
    zeroes_empty_rows: bool = False  # otherwise a row with no key is NaN, as a plain softmax makes it
    rounds: bool = False  # whether the softmax may be rounded to the type of the values
    op: Any = None

    @classmethod
    def all_in(cls, root: ir.OpView | ir.Module) -> Iterator[Self]:
        for op in find_all(root, AttentionOp):
            (*heads, group, queries, keys, depth, width), places = map(Index, op.sizes), iter(map(Index, op.places))
            k, v, result = (
                Placed(x, next(places), tuple(next(places) for _ in range(len(heads) + 2)))
                for x in (op.k, op.v, *op.outputs)
            )
            query, score = map(body_in, op.regions)
            assert query is not None and score is not None and group.static
            yield cls(
                query, k, v, result, tuple(heads), group.static, queries, keys, depth, width, score, op=op, **op.read()
            )

    def divisor(self, total: ir.Value) -> ir.Value:
        """Emits what a row's sum is divided by. A `total` of the weights that is not 0 is at least 1."""
        is_empty = arith.cmpf(arith.CmpFPredicate.OEQ, total, constant(total.type, 0))
        return arith.select(
            is_empty if self.zeroes_empty_rows else self.keys.at_most(0), constant(total.type, 1), total
        )

    def emit(self) -> ir.OpView:
        tensors = self.k, self.v, self.result
        sizes = values([*self.heads, self.group, self.queries, self.keys, self.depth, self.width])
        places = values(index for each in tensors for index in (each.offset, *each.strides))
        k, v, result = ([each.flat] for each in tensors)
        op = AttentionOp.create([k, v, sizes, places, result], results=[self.result.flat.type])
        op.write(self)
        indices = [ir.IndexType.get()] * (len(self.heads) + 3)
        fill_region(op.query, self.query, indices)
        fill_region(op.score, self.score, [*indices, type_of("f32")])
        return op
