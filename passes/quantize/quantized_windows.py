"""A convolution's quantized operands. The windows of a dequantized image are its codes' windows, dequantized."""

import dataclasses

from ..core.sizes import product
from ..ir.generics import Read, elementwise
from ..ir.mlir import ancestors, arith, func, ir, linalg
from ..ir.ordering import constant_values
from ..ir.reshapes import behind_reshapes
from ..ir.scalars import type_of
from ..ir.shapes import Shapes
from ..ir.windows import Windows
from ..machine.formats import Format
from .quantized import Parameter, Quantized, recognize


def recognize_image(image: ir.Value, shapes: Shapes) -> Quantized | str | None:
    """Does as `recognize`, with a row for each pixel."""
    *pixels, channels = shapes.of(image)
    found = recognize(shapes.reshape(image, (product(pixels), channels)), 1, shapes)
    if not isinstance(found, Quantized):
        return found
    if not found.encoding.is_integer or any(each.for_each_row or each.group for each in found.parameters):
        return "an image is gathered as codes only if they are integers, with one scale and one zero point"
    return found


def recognize_windows(op: ir.OpView, windows: Windows, shapes: Shapes) -> Quantized | str | None:
    """Does as `recognize`. The codes are padded with the zero point, which stands for 0."""
    shape = shapes.of(windows.image)
    found = recognize_image(windows.image, shapes)
    if not isinstance(found, Quantized):
        return found
    padding = None
    if found.zero_point and windows.is_padded:
        if not _is_a_code(found.zero_point, found.format, op):
            return f"their zero point pads the image, so it must be {found.format} or a constant in that range"
        reads = {"point": Read(found.zero_point.values, [0, 1], found.zero_point.format, "s32")}
        padding = elementwise(shapes, (1, 1), "s8", reads, lambda point: arith.trunci(type_of("s8"), point))
    image, is_unsigned = shapes.reshape(found.codes, shape), found.format.is_unsigned
    of_codes = dataclasses.replace(windows, image=image, is_unsigned=is_unsigned, padding=padding)
    return dataclasses.replace(found, codes=of_codes.whole(shapes))


def _is_a_code(zero_point: Parameter, format: Format, user: ir.OpView) -> bool:
    if zero_point.format == format:
        return True
    maker = behind_reshapes(zero_point.values).owner
    if isinstance(maker, linalg.GenericOp) and isinstance(literal := maker.operands[0].owner, arith.ConstantOp):
        return isinstance(literal.value, ir.IntegerAttr) and format.low <= literal.value.value <= format.high
    return zero_point.values in constant_values(next(op for op in ancestors(user) if isinstance(op, func.FuncOp)))
