"""Which of a contraction's dequantized operands can be multiplied as codes, and what to call the result."""

import math
from dataclasses import dataclass

from ..core.integers import round_up
from ..ir.reshapes import behind_reshapes
from ..ir.structured import is_blockwise, is_structured
from ..ir.windows import Windows
from ..machine.encodings import Encoding
from .quantized import Parameter, Quantized

# Groups are padded to this much of K, which for a smaller group could cost more than the codes save.
_ALIGNMENT, _LEAST_RAGGED_GROUP = 8, 16
_MOST_S32 = 2**31 - 1


@dataclass(frozen=True)
class Scheme:
    activations: Quantized
    weights: Quantized

    @property
    def block(self) -> int | None:
        """The most of K over which no parameter changes, if that is not all of it."""
        return math.gcd(*self.activations.groups, *self.weights.groups) or None

    @property
    def is_integer(self) -> bool:
        return self.activations.encoding.is_integer and self.weights.encoding.integers is not None

    @property
    def longest_exact_sum(self) -> int:
        """The most products that cannot overflow s32. Sums on the way may wrap round; only the last must fit."""
        return _MOST_S32 // (_magnitude(self.activations) * _magnitude(self.weights))

    def describe(self, n: int, k: int) -> str:
        activations, weights = self.activations, self.weights
        if not self.is_integer:
            kind = f"weight-only {_kind(weights.encoding)}" if not activations.format.is_code else "fp8 activations"
        elif activations.scale is None:
            kind = "integer"
        else:
            maker = behind_reshapes(activations.scale.values).owner
            is_measured = is_structured(maker) and any(is_blockwise(each.owner) for each in maker.operands)
            kind = "dynamic int8" if is_measured else "static int8"
        stored = sum(math.prod(each.values.type.shape) * each.format.bits for each in weights.parameters)
        step = granule_of(weights, k) if weights.encoding.is_sub_byte else 1
        padding = round_up(self.block, step) / self.block if self.block else 1
        bits = weights.format.bits * padding + stored / (n * k)
        rows = f"activations: {activations.format}{_parameters(activations, 'row')}"
        channels = f"weights: {_kind(weights.encoding)}{_parameters(weights, 'channel')}"
        return f"{kind}\n{rows}\n{channels}; {bits:.2f} bits for each weight"


def _is_in_steps(weights: Quantized) -> bool:
    return bool(weights.groups) or weights.encoding.is_sub_byte


def granule_of(weights: Quantized, k: int) -> int:
    """Returns what a block of K is padded to: the most that a micro-kernel takes at once, or a half of that."""
    step = max(_ALIGNMENT, weights.encoding.least_group)
    takes_halves = step > _LEAST_RAGGED_GROUP == math.gcd(*weights.groups) and k % step == 0
    return _LEAST_RAGGED_GROUP if takes_halves else step


def weights_objection(weights: Quantized, k: int, windows: Windows | None) -> str | None:
    block, step = math.gcd(*weights.groups), granule_of(weights, k)
    # Zeros between the blocks, or a sum of the activations for each, would have every window stored.
    is_plain = not (weights.zero_point or weights.offset or block % step)
    if windows and _is_in_steps(weights) and not (is_plain and windows.groups == 1 and windows.depth % step == 0):
        return f"sub-byte or grouped codes need a convolution of one group, no zero point, and K in steps of {step}"
    if block % step and (block < _LEAST_RAGGED_GROUP or len(weights.groups) > 1):
        return f"their parameters change every {block} of K, and a group must be {_LEAST_RAGGED_GROUP} or more"
    return None


def activations_objection(activations: Quantized, weights: Quantized, k: int, windows: Windows | None) -> str | None:
    step = granule_of(weights, k)
    if windows and _is_in_steps(weights):
        return "a convolution multiplies integers only by 8-bit weights with a scale for each channel"
    if activations.format.bits != 8 or activations.offset:
        return "only 8-bit codes with a scale and a zero point are multiplied as they are"
    if activations.format.is_integer and not weights.encoding.integers:
        return f"integer codes need integer weights, not {weights.encoding}"
    if activations.groups and activations.zero_point:
        return "a zero point needs one scale for the whole of K"
    if activations.groups and (block := math.gcd(*activations.groups, *weights.groups)) % step:
        return f"their blocks and the weights' groups share only {block} of K, not a multiple of {step}"
    return None


def _magnitude(operand: Quantized) -> int:
    format = operand.encoding.numbers
    return format.high - format.low if operand.zero_point or operand.offset else format.magnitude


def _kind(encoding: Encoding) -> str:
    return f"int{encoding.bits}" if encoding.is_integer else encoding.name


def _parameters(operand: Quantized, row: str) -> str:
    def scope(parameter: Parameter) -> str:
        if parameter.group:
            return f"each {parameter.group} of K"
        return f"each {row}" if parameter.for_each_row else "the tensor"

    named = {"scale": operand.scale, "zero point": operand.zero_point, "offset": operand.offset}

    def second_level(parameter: Parameter) -> str:
        return f" times {parameter.times.format} for {scope(parameter.times)}" if parameter.times else ""

    return "".join(
        f", {each.format} {name} for {scope(each)}{second_level(each)}" for name, each in named.items() if each
    )
