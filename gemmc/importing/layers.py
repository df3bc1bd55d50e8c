"""Products, convolutions, pools and norms, as the frameworks define them."""

import re
from collections.abc import Callable, Sequence

from .. import ops
from ..graph.values import Value
from ..ops import convolutions, pooling, views
from ..passes.core.errors import Error
from ..passes.core.geometry import Slide
from ..passes.core.sizes import product, quotient
from .arithmetic import add, met, multiply
from .contents import number_in
from .facts import equate_shapes, facts
from .movement import expanded, image_behind, padded, permuted, repeated, reshaped, swapped


def linear(x: Value, w: Value, bias: Value | None = None, activations: str | None = None) -> Value:
    facts().equate(x.shape[-1], w.shape[-1])
    y = ops.linear(x, w, activations=activations) if len(w.shape) == 2 else matmul(x, w)
    return y if bias is None else add(y, bias)


def matmul(a: Value, b: Value, activations: str | None = None) -> Value:
    if len(b.shape) == 2:
        return linear(a, swapped(b), activations=activations)
    facts().equate(a.shape[-1], b.shape[-2:][0])
    met(a.shape[:-2], b.shape[:-2])
    if (
        b._op == "multiply"
        and b._operands[1]._op == "number"
        and (unscaled := b._operands[0]).shape == b.shape
        and unscaled.dtype == b.dtype
    ):
        return multiply(matmul(a, unscaled), b._operands[1])  # exporters scale the keys, which attention reads in place
    return ops.matmul(a, b)


def einsum(equation: str, *operands: Value) -> Value:
    """Computes an einsum two operands at a time, from the left."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    counts = [len(each.shape) - len(term.replace("...", "")) for term, each in zip(terms, operands, strict=True)]
    spare = "".join(map(chr, range(0x100, 0x100 + max(counts))))
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, counts, strict=True)]
    single = "".join(sorted(letter for letter in re.sub(r"[.,]", "", left) if left.count(letter) == 1))
    wanted = right.replace("...", spare) if arrow else spare + single
    if any(len(set(term)) < len(term) for term in terms):
        raise Error("it takes a diagonal")
    (own, x), *others = zip(terms, operands, strict=True)
    for at, (theirs, y) in enumerate(others):
        own, x = _contracted(own, x, theirs, y, wanted + "".join(terms[at + 2 :]))
    own, x = _summed(own, x, wanted)
    return permuted(x, list(map(own.index, wanted)))


def _summed(letters: str, x: Value, kept: str) -> tuple[str, Value]:
    axes = tuple(axis for axis, letter in enumerate(letters) if letter not in kept)
    return "".join(letter for letter in letters if letter in kept), ops.sum(x, axes) if axes else x


def _contracted(left: str, a: Value, right: str, b: Value, kept: str) -> tuple[str, Value]:
    (left, a), (right, b) = _summed(left, a, kept + right), _summed(right, b, kept + left)
    batch, summed = (
        [each for each in left if each in right and (each in kept) == is_kept] for is_kept in (True, False)
    )
    rows, columns = [each for each in left if each not in right], [each for each in right if each not in left]

    def as_matrices(letters: str, x: Value, first: list[str], second: list[str]) -> Value:
        sizes = dict(zip(letters, x.shape, strict=True))
        x = permuted(x, [letters.index(each) for each in batch + first + second])
        return reshaped(
            x, [*map(sizes.__getitem__, batch), *(product(map(sizes.__getitem__, each)) for each in (first, second))]
        )

    equate_shapes([a.shape[left.index(each)] for each in summed], [b.shape[right.index(each)] for each in summed])
    pair = as_matrices(left, a, rows, summed), as_matrices(right, b, summed, columns)
    y = matmul(*pair) if summed else multiply(*pair)
    sizes = [*(a.shape[left.index(each)] for each in rows), *(b.shape[right.index(each)] for each in columns)]
    return "".join(batch + rows + columns), reshaped(y, [*y.shape[:-2], *sizes])


def attention(
    q: Value, k: Value, v: Value, mask: Value | None = None, bias: Value | None = None, **options: object
) -> Value:
    """Applies `ops.attention`, once the sizes that it needs to be equal are."""
    facts().equate(q.shape[-1], k.shape[-1])
    equate_shapes(k.shape[:-1], v.shape[:-1])
    q = expanded(q, (*met(q.shape[:-3], k.shape[:-3]), *q.shape[-3:]))
    if quotient(q.shape[-3], k.shape[-3]) is None:
        facts().cannot_divide(q.shape[-3], k.shape[-3])
    for each in mask, bias:
        met((*q.shape[:-1], k.shape[-2]), each.shape if each is not None else ())
    return ops.attention(q, k, v, mask, bias=bias, **options)  # type: ignore[arg-type]


def convolved(op: str, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide], groups: int) -> Value:
    """Convolves an image that has its channels first. w is in the frameworks' layout."""
    for size in w.shape:
        facts().fixed(size)
    return convolved_by_groups(op, x, convolutions.in_groups(op, w, groups), bias, slides)


def convolved_by_groups(op: str, x: Value, w: Value, bias: Value | None, slides: Sequence[Slide]) -> Value:
    if not 3 <= len(x.shape) == len(slides) + 2 <= 5:
        raise Error("gemmc convolves a batch of images that have 1, 2 or 3 axes")
    facts().equate(x.shape[1], w.shape[0] * w.shape[-1])
    x, slides = _without_zero_margins(x, slides) if op == "conv" else (x, slides)
    image = views.channels_last(x, len(x.shape)) if (behind := image_behind(x)) is None else behind
    return views.channels_first(convolutions.convolution(op, image, w, bias, slides))


def _without_zero_margins(x: Value, slides: Sequence[Slide]) -> tuple[Value, Sequence[Slide]]:
    """Moves zeros that an image has been padded with into a convolution's own padding, which is not stored."""
    is_turned = x._op == "channels_first"
    image = x._operands[0] if is_turned else x
    if image._op != "concatenate" or not 0 <= (at := (axis := image._parameters[0]) - 2 + is_turned) < len(slides):
        return x, slides
    pieces = image._operands
    kept = [place for place, each in enumerate(pieces) if not (isinstance(each.shape[axis], int) and _is_zero(each))]
    if len(kept) != 1 or (core := facts().refreshed(pieces[kept[0]])).dtype != image.dtype:
        return x, slides
    before, after = (sum(each.shape[axis] for each in side) for side in (pieces[: kept[0]], pieces[kept[0] + 1 :]))
    wider = slides[at]._replace(before=slides[at].before + before, after=slides[at].after + after)
    return _without_zero_margins(
        views.channels_first(core) if is_turned else core, [*slides[:at], wider, *slides[at + 1 :]]
    )


def _is_zero(x: Value) -> bool:
    return bool(number_in(x._operands[0] if x._op == "cast" else x) == 0)


def pooled(op: str, x: Value, slides: Sequence[Slide], rounds_up: bool, counts_padding: bool = False) -> Value:
    """Pools an image that has its channels first. With `rounds_up`, a last window may hang over the padding."""
    longer = list(slides)
    for axis, slide in enumerate(slides if rounds_up else ()):
        size = facts().fixed(x.shape[2 + axis])
        count = -(-(size + slide.before + slide.after - slide.span) // slide.stride) + 1
        count -= (count - 1) * slide.stride >= size + slide.before
        longer[axis] = slide._replace(after=max((count - 1) * slide.stride + slide.span - size - slide.before, 0))
    if op == "max_pool":
        return pooling.pooled(op, x, longer, False)
    if counts_padding and any(new.after > old.after for new, old in zip(longer, slides, strict=True)):
        for axis, (new, old) in enumerate(zip(list(longer), slides, strict=True)):
            x = padded(x, 2 + axis, old.before, min(old.after, new.after))
            longer[axis] = new._replace(before=0, after=max(new.after - old.after, 0))
        counts_padding = False
    return pooling.pooled(op, x, longer, False, counts_padding)


def over_the_image(reduce: Callable[..., Value], x: Value) -> Value:
    """Reduces all axes after the channels, and keeps them. An image that has its channels last is read so."""
    if x._op != "channels_first":
        return reduce(x, tuple(range(2, len(x.shape))), keepdims=True)
    return reshaped(
        reduce(x._operands[0], tuple(range(1, len(x.shape) - 1))), (*x.shape[:2], *[1] * (len(x.shape) - 2))
    )


def for_each_channel(x: Value, parameter: Value) -> Value:
    return reshaped(parameter, (-1, *[1] * (len(x.shape) - 2)))


def scaled_by_channel(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else multiply(x, for_each_channel(x, weight))
    return x if bias is None else add(x, for_each_channel(x, bias))


def batch_norm(x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, eps: float) -> Value:
    scale = ops.rsqrt(add(ops.cast(variance, "f32"), eps))
    scale = scale if weight is None else multiply(scale, weight)
    shift = -multiply(mean, scale)
    return scaled_by_channel(x, scale, shift if bias is None else add(shift, bias))


def group_norm(x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    rows = reshaped(x, (x.shape[0], groups, -1))
    if x._op != "channels_first":
        return scaled_by_channel(reshaped(ops.layer_norm(rows, None, None, eps), x.shape), weight, bias)

    def by_channel(moment: Value) -> Value:
        spread = repeated(moment, (1, x.shape[1] // groups, 1), each_element=True)
        return reshaped(spread, (*x.shape[:2], *[1] * (len(x.shape) - 2)))

    # Only the moments are taken from a transposed copy, so that the image keeps its channels last.
    mean = ops.mean(rows := ops.cast(rows, "f32"), -1, keepdims=True)
    scale = ops.rsqrt(ops.mean((centred := rows - mean) * centred, -1, keepdims=True) + eps)
    return scaled_by_channel(ops.cast((x - by_channel(mean)) * by_channel(scale), x.dtype), weight, bias)


def norm(x: Value, count: int, weight: Value | None, bias: Value | None, eps: float, is_centred: bool = True) -> Value:
    """Applies a layer norm, or an RMS norm, over the last `count` axes."""
    if count > 1:
        y = reshaped(norm(reshaped(x, (*x.shape[:-count], -1)), 1, None, None, eps, is_centred), x.shape)
        y = y if weight is None else multiply(y, weight)
        return y if bias is None else add(y, bias)
    met(x.shape, *(each.shape for each in (weight, bias) if each is not None))
    return ops.layer_norm(x, weight, bias, eps) if is_centred else ops.rms_norm(x, weight, eps)
