"""The left operand of a convolution's GEMM: a row for each window of the image, with its taps side by side.

    linalg.generic {gemmc.decode, gemmc.windows = {...}} ins(%image, %group, %top, %left) outs(%rows)
      { %rows[m, k] is channel k % C at tap k / C of window m, or padding }

The whole matrix is never stored. Like any decode, the op sinks to a block of rows, which starts at `%top` and `%left`.
With groups it has one more loop, until `tile-threads` takes their batch apart.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from ..core.geometry import Slide, windows_in
from ..core.sizes import product
from .index import Index, dims, select, values
from .lookups import all_of, is_below, tap_of, unravel, windows_along
from .mlir import arith, constant, ir, is_marked, linalg, mark, read_attribute, refuse, tensor, to_attribute
from .scalars import convert, element_of
from .shapes import Shapes
from .structured import DECODE, empty, generic, projection

WINDOWS = "gemmc.windows"


@dataclass(frozen=True)
class Windows:
    image: ir.Value  # [batch, sizes..., channels]
    slides: tuple[Slide, ...]
    groups: int
    is_unsigned: bool
    padding: ir.Value | None = None  # [1, 1], if it is not zero
    corner: tuple[Index, ...] = field(default_factory=lambda: (Index(0),) * 3)  # the first group, row and column

    @classmethod
    def of(cls, op: ir.OpView) -> Self | None:
        if not is_marked(op, WINDOWS):
            return None
        match read_attribute(op, WINDOWS), list(op.inputs):
            case {"slides": tuple(slides), "groups": int(groups), "unsigned": sign}, [image, group, top, left, *rest]:
                corner = tuple(map(Index, (group, top, left)))
                return cls(
                    image, tuple(Slide(*each) for each in slides), groups, bool(sign), next(iter(rest), None), corner
                )
        raise refuse(op, f"has a {WINDOWS} that gather-windows did not write")

    @property
    def channels(self) -> int:
        """Of one group."""
        return int(self.image.type.shape[-1] // self.groups)

    @property
    def depth(self) -> int:
        return math.prod(slide.taps for slide in self.slides) * self.channels

    @property
    def is_padded(self) -> bool:
        return any(slide.before > 0 or slide.after > 0 for slide in self.slides)

    def whole(self, shapes: Shapes) -> ir.Value:
        """`[M, K]`, or `[groups, M, K]`."""
        batch, *sizes, _ = shapes.of(self.image)
        shape = (self.groups, batch * product(windows_in(sizes, self.slides)), self.depth)[self.groups == 1 :]
        return shapes.record(self.gather(shapes.empty(shape, element_of(self.image))), shape)

    def of_group(self, whole: ir.Value, group: Index) -> ir.Value:
        return replace(self, corner=(group, *self.corner[1:])).gather(empty(dims(whole)[1:], element_of(whole)))

    def moved(self, down: Index, right: Index) -> Self:
        group, top, left = self.corner
        return replace(self, corner=(group, top + down, left + right))

    def window_at(self, row: Index) -> list[Index]:
        """Its image in the batch, and its number along each axis."""
        _, *sizes, _ = dims(self.image)
        return unravel(row, [0, *map(windows_along, self.slides, sizes)])

    def gather(self, destination: ir.Value) -> ir.Value:
        """It converts to the destination's type."""
        rank, paddings = destination.type.rank, [] if self.padding is None else [self.padding]

        def body(_: ir.Value, *scalars: ir.Value) -> list[ir.Value]:
            counters = [*[Index(0)] * (3 - rank), *(Index(linalg.IndexOp(loop).result) for loop in range(rank))]
            group, row, column = (counter + start for counter, start in zip(counters, scalars, strict=False))
            padding = scalars[3] if paddings else constant(element_of(self.image), 0)
            return [convert(self._element(group, row, column, padding), scalars[-1].type, self.is_unsigned)]

        inputs = [self.image, *values(self.corner), *paddings]
        maps = [projection(rank, [None] * getattr(each.type, "rank", 0)) for each in inputs]
        op = generic(inputs, [destination], [*maps, ir.AffineMap.get_identity(rank)], body)
        op.attributes[WINDOWS] = to_attribute(
            {"slides": self.slides, "groups": self.groups, "unsigned": self.is_unsigned}
        )
        return mark(op, DECODE).result

    def _element(self, group: Index, row: Index, column: Index, padding: ir.Value) -> ir.Value:
        batch, *window = self.window_at(row)
        *taps, channel = unravel(column, [*(slide.taps for slide in self.slides), self.channels])
        position = list(map(tap_of, self.slides, window, taps))
        is_inside = all_of(map(is_below, position, dims(self.image)[1:-1]))
        indices = [batch, *(select(is_inside, each, 0) for each in position), group * self.channels + channel]
        return arith.select(is_inside, tensor.extract(self.image, values(indices)), padding)
