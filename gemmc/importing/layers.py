"""Products, attention and the norms of rows, as the frameworks define them."""

import re

from .. import ops
from ..graph.values import Value
from ..passes.core.errors import Error
from ..passes.core.sizes import product, quotient
from .arithmetic import add, met, multiply
from .facts import equate_shapes, facts
from .movement import expanded, permuted, reshaped, swapped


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


def norm(x: Value, count: int, weight: Value | None, bias: Value | None, eps: float, is_centred: bool = True) -> Value:
    """Applies a layer norm, or an RMS norm, over the last `count` axes."""
    if count > 1:
        y = reshaped(norm(reshaped(x, (*x.shape[:-count], -1)), 1, None, None, eps, is_centred), x.shape)
        y = y if weight is None else multiply(y, weight)
        return y if bias is None else add(y, bias)
    met(x.shape, *(each.shape for each in (weight, bias) if each is not None))
    return ops.layer_norm(x, weight, bias, eps) if is_centred else ops.rms_norm(x, weight, eps)
