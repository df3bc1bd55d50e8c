"""Finds the shapes and dtypes of PyTorch's own results, by running its ops on tensors that have no data."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...passes.core.sizes import Dynamic, Shape, Size, derived, evaluate, names_in
from ..programs.nodes import Node, leaves_of, mapped
from .sizes import TracedFacts

_PRIMES = 101, 103, 107, 109, 113, 127, 131, 137, 139, 149, 151, 157  # for sizes that cannot be taken for each other


class Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def retyped(self, old: torch.dtype, new: torch.dtype) -> "Meta":
        return self._replace(dtype=new) if self.dtype is old else self


class Outcome(NamedTuple):
    results: tuple[Meta, ...]
    packing: type | None  # of several
    is_alias: bool  # of an operand


def meta_of(tensor: torch.Tensor) -> Meta:
    return Meta(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def outcome_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Outcome:
    """Runs an op whose tensors are `Boxed`. Some know their shapes only for a GPU's dtypes, so bf16 is tried too."""
    try:
        return _outcome_of(function, args, kwargs)
    except RuntimeError as error:
        if "BF16" not in str(error):
            raise
    dtypes = {each.meta.dtype for each in leaves_of((args, kwargs)) if isinstance(each, Boxed)}
    [own] = (each for each in dtypes if each.is_floating_point)
    narrowed = mapped(
        lambda each: Boxed(each.meta.retyped(own, torch.bfloat16)) if isinstance(each, Boxed) else each, (args, kwargs)
    )
    outcome = _outcome_of(function, *narrowed)
    return outcome._replace(results=tuple(each.retyped(torch.bfloat16, own) for each in outcome.results))


def _outcome_of(function: Any, args: Any, kwargs: dict[str, Any]) -> Outcome:
    given: list[torch.Tensor] = []

    def operand(leaf: Any) -> Any:
        if not isinstance(leaf, Boxed):
            return leaf
        given.append(torch.empty_strided(leaf.meta.shape, leaf.meta.strides, dtype=leaf.meta.dtype, device="meta"))
        return given[-1]

    args, kwargs = mapped(operand, (args, kwargs))
    result = function(*args, **kwargs | ({"device": "meta"} if "device" in kwargs or not given else {}))
    results = list(result) if isinstance(result, list | tuple) else [result]
    if not all(type(each) is torch.Tensor and each.layout is torch.strided for each in results):
        raise TypeError("it does not give plain tensors")
    storages = {each.untyped_storage()._cdata for each in given}
    is_alias = any(each.untyped_storage()._cdata in storages for each in results)
    return Outcome(
        tuple(map(meta_of, results)),
        type(result) if results != [] and isinstance(result, list | tuple) else None,
        is_alias,
    )


class Boxed:
    """A tensor among an op's arguments. It is no tuple, which would be taken for a sequence."""

    __slots__ = ("meta",)

    def __init__(self, meta: Meta) -> None:
        self.meta = meta

    def __repr__(self) -> str:
        return repr(tuple(self.meta))


def guessed_shapes(node: Node, outcome: Outcome, facts: TracedFacts) -> list[Shape]:
    """Works out the shapes of the results of an op that the table lacks, by trying it on other sizes.

    A program checks them at each call. Where they cannot be worked out, the sizes that the op reads are pinned.
    """
    leaves = list(leaves_of((node.args, node.kwargs)))
    shapes = [leaf.kind.shape if isinstance(leaf, Node) and leaf.kind else (leaf,) for leaf in leaves]
    sizes = list(
        dict.fromkeys(
            size
            for shape in shapes
            for each in shape
            if isinstance(each, Dynamic) and isinstance(size := facts.simplest(each), Dynamic)
        )
    )
    if not (names := list(dict.fromkeys(name for size in sizes for name in names_in(size)))):
        return [each.shape for each in outcome.results]
    by_hint = dict(zip(dict.fromkeys(map(facts.hints.get, names)), itertools.cycle(_PRIMES)))
    for values in dict(zip(names, itertools.cycle(_PRIMES))), {name: by_hint[facts.hints[name]] for name in names}:
        try:
            other = _outcome_at(node, values, facts)
            return [
                tuple(_fitted(*pair, sizes, values, facts) for pair in zip(one.shape, two.shape, strict=True))
                for one, two in zip(outcome.results, other.results, strict=True)
            ]
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
    facts.fixed(sizes[0])
    raise AssertionError("a dynamic size was not pinned")


def _outcome_at(node: Node, values: Mapping[str, int], facts: TracedFacts) -> Outcome:
    def at(leaf: Any) -> Any:
        if isinstance(leaf, Node) and leaf.kind:
            return Boxed(meta_of(torch.empty(list(map(at, leaf.kind.shape)), dtype=leaf.kind.dtype, device="meta")))
        return evaluate(facts.simplest(leaf), values, int) if isinstance(leaf, Dynamic) else leaf

    return outcome_of(node.function, *mapped(at, (node.args, node.kwargs)))


def _fitted(here: int, there: int, sizes: Sequence[Size], values: Mapping[str, int], facts: TracedFacts) -> Size:
    """Returns a size that has the first value in this call, and the second where the names have those values."""
    if here == there:
        return here
    for size in (*sizes, *(a * b for a, b in itertools.combinations(sizes, 2))):
        ours, theirs = facts.hint(size), evaluate(size, values, int)
        factor, rest = divmod(there - here, theirs - ours) if ours != theirs else (0, 0)
        if factor > 0 and not rest and (factor == 1 or abs(here - factor * ours) < min(_PRIMES)):
            return derived(size * factor, here - factor * ours)
    raise ValueError("no size fits")
