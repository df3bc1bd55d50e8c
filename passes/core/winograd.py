"""Winograd's F(2x2, 3x3), which has 16 products for four pixels in place of 36.

Along one axis, for pixels d and taps g:

    m0 = (d0 - d2) g0                       m2 = (d2 - d1) (g0 - g1 + g2) / 2           y0 = m0 + m1 + m2
    m1 = (d1 + d2) (g0 + g1 + g2) / 2       m3 = (d1 - d3) g2                           y1 = m1 - m2 - m3

No factor is above 1, so the error stays that of a plain sum, as it would not with larger patches. Nor does a pixel
reach a result whose window it is not in.
"""

from collections.abc import Sequence

from .geometry import Slide

SIDE, PRODUCTS = 4, 16  # of a patch

# The factors of the pixels and of the taps in each product, and of the products in each result.
OF_PIXELS = (1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)
OF_TAPS = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
OF_PRODUCTS = (1, 1, 1, 0), (0, 1, -1, -1)
OF_WHOLE_TAPS = (2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)  # for integers, whose results are then fourfold


def takes(slides: Sequence[Slide]) -> bool:
    return [(each.taps, each.stride, each.dilation) for each in slides] == [(3, 1, 1)] * 2
