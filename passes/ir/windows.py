"""The left operand of a convolution's GEMM: a row for each window of the image, with its taps side by side.

    linalg.generic {gemmc.windows = {...}} ins(%image, %group, %top, %left) outs(%rows)
      { %rows[m, k] is channel k % C at tap k / C of window m, or padding }

On a CPU the whole matrix is never stored: the GEMM takes this op in, and emits it again for each block of rows, which
starts at `%top` and `%left`. With groups it has one more loop.

In Winograd's form a row has, in place of its taps, the 16 sums of pixels of its patch, each with the factor that its
product has in that row's result. So it is a plain GEMM still, though `tile-winograd` does a quarter of that work.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..core import winograd
from ..core.geometry import Slide, windows_in
from ..core.sizes import product
from .attributes import is_marked, read_attribute, to_attribute
from .combinations import combined, picked
from .index import Index, dims, select, values
from .lookups import all_of, is_below, tap_of, unravel, windows_along
from .mlir import arith, ir, memref, refuse, tensor
from .scalars import constant, convert, element_of, integer_type, is_integer, subtract
from .shapes import Shapes
from .structured import counters, generic, projection, written_by

WINDOWS = "gemmc.windows"


@dataclass(frozen=True)
class Windows:
    image: ir.Value  # [batch, sizes..., channels]
    slides: tuple[Slide, ...]
    groups: int
    is_unsigned: bool
    padding: ir.Value | None = None  # [1, 1], if it is not zero
    corner: tuple[Index, ...] = field(default_factory=lambda: (Index(0),) * 3)  # the first group, row and column
    is_winograd: bool = False

    @classmethod
    def of(cls, op: ir.OpView) -> Self | None:
        if not is_marked(op, WINDOWS):
            return None
        try:
            return cls.from_parts(read_attribute(op, WINDOWS), list(op.inputs))
        except (TypeError, ValueError):
            raise refuse(op, f"has a {WINDOWS} that gather-windows did not write") from None

    @classmethod
    def from_parts(cls, fields: Any, operands: Sequence[ir.Value]) -> Self:
        match fields, operands:
            case {"slides": tuple(slides), "groups": int(groups), "unsigned": sign}, [image, group, top, left, *rest]:
                corner, padding = tuple(map(Index, (group, top, left))), next(iter(rest), None)
                return cls(
                    image,
                    tuple(Slide(*each) for each in slides),
                    groups,
                    bool(sign),
                    padding,
                    corner,
                    "winograd" in fields,
                )
        raise ValueError("windows need their slides, groups and sign, an image and a corner")

    def to_fields(self) -> dict[str, Any]:
        form = {"winograd": True} if self.is_winograd else {}
        return {"slides": self.slides, "groups": self.groups, "unsigned": self.is_unsigned} | form

    def operands(self) -> list[ir.Value]:
        return [self.image, *values(self.corner), *([] if self.padding is None else [self.padding])]

    @property
    def channels(self) -> int:
        """Those of one group."""
        return int(self.image.type.shape[-1] // self.groups)

    @property
    def depth(self) -> int:
        return (
            winograd.PRODUCTS if self.is_winograd else math.prod(slide.taps for slide in self.slides)
        ) * self.channels

    @property
    def element(self) -> ir.Type:
        """The type of a row's elements. A sum of bytes needs 16 bits."""
        return integer_type(16) if self.is_winograd and is_integer(self.image) else element_of(self.image)

    @property
    def is_padded(self) -> bool:
        return any(slide.before > 0 or slide.after > 0 for slide in self.slides)

    def whole(self, shapes: Shapes) -> ir.Value:
        """Emits all the windows, as `[M, K]` or `[groups, M, K]`."""
        batch, *sizes, _ = shapes.of(self.image)
        shape = (self.groups, batch * product(windows_in(sizes, self.slides)), self.depth)[self.groups == 1 :]
        return shapes.record(self.gather(shapes.empty(shape, self.element)), shape)

    def of_group(self, group: Index) -> Self:
        return replace(self, corner=(group, *self.corner[1:]))

    def moved(self, down: Index, right: Index) -> Self:
        group, top, left = self.corner
        return replace(self, corner=(group, top + down, left + right))

    def window_at(self, row: Index) -> list[Index]:
        """Returns a row's image in the batch, and its window's number along each axis."""
        _, *sizes, _ = dims(self.image)
        return unravel(row, [0, *map(windows_along, self.slides, sizes)])

    def gather(self, destination: ir.Value) -> ir.Value:
        """Emits the op that writes the windows to `destination`, converted to its type."""
        rank, element = destination.type.rank, self._term if self.is_winograd else self._element

        def body(_: ir.Value, *scalars: ir.Value) -> list[ir.Value]:
            position = [*[Index(0)] * (3 - rank), *counters(rank)]
            group, row, column = (counter + start for counter, start in zip(position, scalars, strict=False))
            padding = constant(element_of(self.image), 0) if self.padding is None else scalars[3]
            is_unsigned = self.is_unsigned and not self.is_winograd
            return [convert(element(group, row, column, padding), scalars[-1].type, is_unsigned)]

        inputs = self.operands()
        maps = [projection(rank, [None] * getattr(each.type, "rank", 0)) for each in inputs]
        op = generic(inputs, [destination], [*maps, ir.AffineMap.get_identity(rank)], body)
        op.attributes[WINDOWS] = to_attribute(self.to_fields())
        return written_by(op)

    def _element(self, group: Index, row: Index, column: Index, padding: ir.Value) -> ir.Value:
        batch, *window = self.window_at(row)
        *taps, channel = unravel(column, [*(slide.taps for slide in self.slides), self.channels])
        return self._pixel(
            batch, list(map(tap_of, self.slides, window, taps)), group * self.channels + channel, padding
        )

    def _term(self, _: Index, row: Index, column: Index, padding: ir.Value) -> ir.Value:
        batch, top, left = self.window_at(row)
        *product, channel = unravel(column, [winograd.SIDE, winograd.SIDE, self.channels])
        patch = [
            [convert(self._pixel(batch, each, channel, padding), self.element, self.is_unsigned) for each in line]
            for line in self.patch(top // 2, left // 2)
        ]
        zero = constant(self.element, 0)
        term = picked(combined(winograd.OF_PIXELS, patch), *product)
        for pixel, which in zip((top, left), product, strict=True):
            signed = {1: term, 0: zero, -1: subtract(zero, term)}
            term = picked([[signed[factor] for factor in line] for line in winograd.OF_PRODUCTS], pixel % 2, which)
        return term

    def patch(self, top: Index, left: Index) -> list[list[list[Index]]]:
        """Returns where each pixel of one of Winograd's patches is, given its number along each axis."""
        down, across = (
            [tap_of(slide, number * 2, tap) for tap in range(winograd.SIDE)]
            for slide, number in zip(self.slides, (top, left), strict=True)
        )
        return [[[y, x] for x in across] for y in down]

    def _pixel(self, batch: Index, position: Sequence[Index], channel: Index, padding: ir.Value) -> ir.Value:
        is_inside = all_of(map(is_below, position, dims(self.image)[1:-1]))
        indices = [batch, *(select(is_inside, each, 0) for each in position), channel]
        read = memref.load if isinstance(self.image.type, ir.MemRefType) else tensor.extract
        return arith.select(is_inside, read(self.image, values(indices)), padding)
