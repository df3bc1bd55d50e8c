"""How a convolution's kernel moves over an image, as plain data."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .sizes import Shape, Size, derived


class Slide(NamedTuple):
    """The kernel's movement along one axis. Tap t of window o lies at `o * stride + t * dilation - before`.

    `before` and `after` pad a convolution's image, and are cut off a transposed one's result.
    """

    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def windows(self, size: Size) -> Size:
        """Counts the windows that fit in an image of that size."""
        return derived(size, self.before + self.after - self.span + self.stride, self.stride)

    def within(self, size: Size) -> "Slide":
        """Leaves out the taps at either end that lie in the padding for every window of an image of that size."""
        if not isinstance(size, int) or not isinstance(windows := self.windows(size), int):
            return self
        first = max(self.before - (windows - 1) * self.stride, 0) // self.dilation
        last = max(min(self.span - self.before - size, self.after), 0) // self.dilation
        padding = self.before - first * self.dilation, self.after - last * self.dilation
        return (
            Slide(self.taps - first - last, self.stride, self.dilation, *padding) if first + last < self.taps else self
        )

    def covered(self, windows: Size) -> Size:
        """Returns the size of the image that so many windows cover."""
        return derived(windows * self.stride, self.span - self.stride - self.before - self.after)


def windows_in(sizes: Iterable[Size], slides: Sequence[Slide]) -> Shape:
    return tuple(slide.windows(size) for slide, size in zip(slides, sizes, strict=True))


def describe(slides: Sequence[Slide]) -> str:
    taps, strides, dilations = ("x".join(map(str, each)) for each in list(zip(*slides, strict=True))[:3])
    extras = {f", stride {strides}": "stride", f", dilation {dilations}": "dilation"}
    return taps + "".join(text for text, name in extras.items() if any(getattr(each, name) > 1 for each in slides))
