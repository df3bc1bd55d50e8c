"""ggml's other quantized types, in the smallest encoding that holds them exactly.

Nothing here knows a type's layout. `gguf.dequantize` decodes a slab of blocks at a time, and each group of its values
is recognized as a scale times an encoding's numbers. Random blocks show which encoding and groups do that for a type.
"""

import functools
import math
from typing import Any, NamedTuple

import gguf
import numpy as np

from ..arrays.conversion import Array
from ..arrays.pages import empty_on_huge_pages
from ..machine.host import default_threads
from ..passes.core.errors import Error
from ..passes.machine.encodings import Encoding
from ..process.background import Background
from ..weights import subbytes
from ..weights.kinds import weight_encodings
from ..weights.parameters import multiplied_out, narrowed
from ..weights.placed import PlacedCodes
from ..weights.placement import Placement
from ..weights.quantized import QuantizedWeight
from .contents import Mapped

Kind = gguf.GGMLQuantizationType

_SLAB = 1 << 18  # weights, whose floats stay in a core's cache
_SLABS_MAPPED = 64  # before the file's pages are given back
_SAMPLES, _LEAST_GROUP, _ABSENT = 256, 8, 0x100


class _SharedScale(NamedTuple):
    """An f16 that multiplies a whole block."""

    places: Array  # of its bits, from the lowest
    unit: float = 1  # with this in its place, the block's values are integers

    def taken_from(self, blocks: Array) -> tuple[Array, Array]:
        """Returns blocks of integers, and what multiplies each."""
        blocks, found, unit = blocks.copy(), np.zeros(len(blocks), np.uint16), int(np.float16(self.unit).view("u2"))
        for bit, place in enumerate(self.places.tolist()):
            octets, shift = blocks[:, place // 8], place % 8
            found |= (octets >> shift & 1).astype(np.uint16) << bit
            octets[:] = octets & (0xFF ^ 1 << shift) | (unit >> bit & 1) << shift
        with np.errstate(invalid="ignore"):  # a NaN is refused later
            return blocks, found.view(np.float16).astype(np.float32) / np.float32(self.unit)


class Widening(NamedTuple):
    """How a type is held. With a shared scale, each group has a byte to multiply that by, and otherwise an f16."""

    kind: Kind
    encoding: Encoding
    group_size: int
    shared: _SharedScale | None

    @property
    def bits(self) -> float:
        """For each weight, with its part of the scales."""
        count = gguf.GGML_QUANT_SIZES[self.kind][0]
        is_single = not self.shared or self.group_size == count
        return self.encoding.bits + (16 / self.group_size if is_single else 8 / self.group_size + 32 / count)

    def describe(self) -> str:
        count, size = gguf.GGML_QUANT_SIZES[self.kind]
        return f"from {self.kind.name}, {8 * size / count:.2f} bits a weight, to {self.encoding}, {self.bits:.2f} bits"

    def weights(self, mapped: Mapped) -> QuantizedWeight:
        """Takes bytes of `[..., N, blocks, size of a block]`."""
        count, rows = gguf.GGML_QUANT_SIZES[self.kind][0], mapped.octets.shape[:-2]
        blocks, step = mapped.octets.reshape(-1, mapped.octets.shape[-1]), _SLAB // count
        packed = empty_on_huge_pages((len(blocks), count * self.encoding.bits // 8), np.dtype(np.uint8))
        own, shared = np.empty((len(blocks), count // self.group_size), self._dtype), np.empty(len(blocks), np.float32)

        def widen(first: int) -> None:
            slab, part = blocks[first : first + step], slice(first, first + step)
            if self.shared:
                slab, shared[part] = self.shared.taken_from(slab)
            if (found := self.recognized(_decoded(slab, self.kind))) is None:
                raise Error(f"it has values of {self.kind.name} that {self.encoding} does not hold")
            packed[part] = subbytes.pack(found[0].reshape(len(slab), -1), self.encoding.codes)
            own[part] = found[1].reshape(len(slab), -1)
            if not first // step % _SLABS_MAPPED:
                mapped.give_back()

        with Background(default_threads()) as pool:
            pool.map(widen, range(0, len(blocks), step))
        mapped.give_back()
        own, k = own.reshape(*rows, -1), mapped.octets.shape[-2] * count
        parameters = {"scale": shared.reshape(*rows, -1), "subscale": own} if self.shared else {"scale": own}
        if self.shared and self.group_size == count:
            parameters = {"scale": narrowed(multiplied_out(parameters)["scale"], "scale")}
        codes = PlacedCodes.in_rows(packed.reshape(*rows, -1), k, self.encoding, Placement.dense(self.encoding.bits))
        return QuantizedWeight._of_parts(codes, parameters, self.group_size)

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int8 if self.shared else np.float16)

    def recognized(self, values: Array) -> tuple[Array, Array] | None:
        """Returns the codes and scales that give exactly those values, if there are any.

        A group's greatest magnitude is one of the encoding's numbers times its scale, so each number is tried in turn.
        """
        groups, (codes_by_number, tops) = values.reshape(-1, self.group_size), _numbers_of(self.encoding)
        greatest = np.abs(groups).view(np.int32).max(1).view(np.float32)  # which orders them as floats, but faster
        codes, scales = np.zeros(groups.shape, np.uint8), np.zeros(len(groups), self._dtype)
        left = np.flatnonzero(greatest)
        with np.errstate(all="ignore"):
            for top in tops:
                exact = greatest[left] / np.float32(top)
                tried = left[exact.astype(self._dtype) == exact]
                numbers = groups[tried] / (scale := greatest[tried] / np.float32(top))[:, None]
                found = codes_by_number.take((whole := numbers.astype(np.int8)).view(np.uint8))
                fits = ~((whole != numbers) | (found == _ABSENT)).view(np.uint64).any(1)
                codes[tried[fits]], scales[tried[fits]] = found[fits], scale[fits]
                if not len(left := left[scales[left] == 0]):
                    return codes, scales
        return None


@functools.cache
def _numbers_of(encoding: Encoding) -> tuple[Array, list[int]]:
    """Returns the code for each int8, by its byte, and the magnitudes, with each sign that a scale may need."""
    numbers, codes = [int(each) for each in encoding.values], np.full(256, _ABSENT, np.uint16)
    codes[numbers] = range(len(numbers))
    signs = (1,) if {-each for each in numbers} == {*numbers} else (1, -1)
    return codes, [sign * each for each in sorted({*map(abs, numbers)} - {0}, reverse=True) for sign in signs]


def _decoded(blocks: Array, kind: Kind) -> Array:
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks.reshape(1, -1), kind).reshape(len(blocks), -1)


@functools.cache
def widening_of(kind: Kind) -> Widening | None:
    """Returns the smallest way to hold a type, or None if `gguf` cannot decode it or no encoding holds it."""
    count, size = gguf.GGML_QUANT_SIZES[kind]
    samples = np.random.default_rng(0).integers(0, 256, (_SAMPLES, size), np.uint8)
    try:
        shared = _shared_scale(samples, kind)
    except NotImplementedError:
        return None
    values = _decoded(shared.taken_from(samples)[0] if shared else samples, kind)
    signed = [each for each in weight_encodings().values() if each.integers and not each.integers.is_unsigned]
    groups = [group for group in range(_LEAST_GROUP, count + 1, _LEAST_GROUP) if not count % group]
    ways = sorted(
        (Widening(kind, each, group, shared) for each in signed for group in groups), key=lambda way: way.bits
    )
    return next((way for way in ways if way.recognized(values[:2]) and way.recognized(values)), None)


def _shared_scale(samples: Array, kind: Kind) -> _SharedScale | None:
    """Finds a block's f16, if it has one: the 16 bits of which each changes all its values."""
    decoded = _decoded(samples, kind)
    usual = int(np.argmax(np.isfinite(decoded).all(1) & decoded.any(1)))
    flips = np.packbits(np.eye(8 * samples.shape[1], dtype=np.uint8), axis=1, bitorder="little")
    changed = _decoded(samples[usual] ^ flips, kind) != decoded[usual]
    if len(places := np.flatnonzero(changed[:, decoded[usual] != 0].all(1))) != 16:
        return None
    values = _decoded(_SharedScale(places).taken_from(samples)[0], kind)
    return _SharedScale(places, math.lcm(*(each.as_integer_ratio()[1] for each in np.unique(values).tolist())))
