"""A depthwise convolution in the body of an elementwise op, whose rows are its windows.

The op that finds a window's place in its line of the image has the attribute `gemmc.slide`, which says how the window
moves along that line.
"""

from dataclasses import dataclass
from typing import Self

from ..core.geometry import Slide
from ..core.integers import ceildiv
from ..core.sizes import Size
from .attributes import read_attribute, to_attribute
from .index import Index, dim
from .mlir import arith, body_of, find_all, ir, linalg, memref, scf, tensor

SLIDE = "gemmc.slide"
_LONGEST_RUN = 7  # windows; their sums and as many weights fill 16 registers


def note_slide(window: Index, slide: Slide, size: Size, channels: int) -> None:
    """Marks a window's place, if its line has several, and their count tells the line's size."""
    windows = slide.windows(size)
    spare = size - slide.covered(windows) if isinstance(size, int) else 0 if slide.stride == 1 else None
    op = window.value.owner
    if spare is not None and windows != 1 and isinstance(op, arith.RemUIOp):
        op.attributes[SLIDE] = to_attribute({"slide": slide, "spare": spare, "channels": channels})


@dataclass(frozen=True)
class Taps:
    window: ir.Value  # its place in its line
    nest: scf.ForOp  # sums the taps. The innermost loop goes along the line, and loads a pixel and then a weight.
    slide: Slide
    spare: int  # pixels at the end of a line that no window reaches
    channels: int

    @classmethod
    def of(cls, op: ir.OpView) -> Self | None:
        """Reads an op that has one such convolution, and all of its channels as columns."""
        ops = list(body_of(op).operations) if isinstance(op, linalg.GenericOp) else []
        match [each for each in ops if SLIDE in each.attributes], [each for each in ops if isinstance(each, scf.ForOp)]:
            case [window], [nest] if len(find_all(nest, memref.LoadOp, tensor.ExtractOp)) == 2:
                fields = read_attribute(window, SLIDE)
                taps = cls(window.result, nest, Slide(*fields["slide"]), fields["spare"], fields["channels"])
                return taps if dim(op.outputs[0], 1).static == taps.channels else None
        return None

    @property
    def windows(self) -> Index:
        """How many a line has."""
        return Index(self.window.owner.rhs)

    @property
    def run(self) -> int:
        """How many neighbouring windows are summed together."""
        windows = self.windows.static
        return ceildiv(windows, ceildiv(windows, _LONGEST_RUN)) if windows else _LONGEST_RUN
