"""The layers that `gemmc bench` and `gemmc tune` are asked about: shapes and models, in a scheme."""

import argparse
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .. import QuantizedWeight, quantize_weight
from ..arrays.conversion import Array
from ..arrays.dtypes import dtype_name, numpy_dtype
from ..passes.core.errors import Error, require_count
from ..passes.core.limits import MAX_DIMENSION
from ..weights.kinds import bits_of, default_group_size, either, schemes, schemes_for_quantized_activations
from .models import distinct_linears
from .timed_linear import TimedLinear, random_array

_BYTES_AN_ELEMENT = 32  # the float64 reference, and a copy for each contender


@dataclass(frozen=True)
class Case:
    name: str
    count: int
    m: int | None  # for a shape that gives it
    n: int
    k: int
    load: Callable[[], tuple[Array | QuantizedWeight, Array | None]]
    stored_as: str | None = None  # for weights that a file has quantized

    def in_scheme(self, arguments: argparse.Namespace) -> tuple[TimedLinear, Array | None]:
        """Returns the layer in the requested scheme, with no rows yet, and its floats if it was quantized here."""
        w, bias = self.load()
        dtype = numpy_dtype(arguments.dtype or ("f32" if isinstance(w, QuantizedWeight) else dtype_name(w.dtype)))
        with np.errstate(over="ignore"):
            x, bias = np.empty((0, self.k), dtype), None if bias is None else bias.astype(dtype)
            if isinstance(w, QuantizedWeight):
                return TimedLinear(x, w, bias, arguments.activations), None
            w = w.astype(dtype, order="C")
        if not arguments.weights:
            return TimedLinear(x, w, bias), None
        group = arguments.group or default_group_size(arguments.weights)
        try:
            codes = quantize_weight(w, bits_of(schemes()[arguments.weights]), group)
        except Error as error:
            raise Error(f"cannot quantize {self.name!r}: {error}") from None
        return TimedLinear(x, codes, bias, arguments.activations), w


def cases_of(arguments: argparse.Namespace, rows: Sequence[int], whole: Collection[str] = ()) -> list[Case]:
    """Returns the checked layers that the command line names.

    `rows` are the values of M for those that give none. The subjects in `whole` need not have any.
    """
    _check_group(arguments)
    cases = [case for subject in arguments.subjects for case in _cases(subject, subject in whole)]
    has_codes, fitting = bool(whole) or any(case.stored_as for case in cases), schemes_for_quantized_activations()
    if arguments.activations and arguments.weights not in fitting and (arguments.weights or not has_codes):
        raise Error(f"--activations needs --weights of {either(fitting)}, or a file of quantized weights")
    for case in cases:
        _check_memory(case.m or max(rows), case.n, case.k)
    return cases


def _check_group(arguments: argparse.Namespace) -> None:
    if arguments.group is not None and not arguments.weights:
        raise Error("--group needs --weights")
    if arguments.group is not None and not 16 <= arguments.group <= MAX_DIMENSION:
        raise Error(f"--group must be from 16 to {MAX_DIMENSION}; K or more gives one scale for each channel")


def is_shape(subject: str) -> bool:
    """Whether it is meant as a shape, even a mistyped one, and not as a model."""
    return bool(re.fullmatch(r"([-0-9.,]*|[mM])([xX\u00d7*][-0-9.,]*)+|[0-9]+", subject)) and not os.path.exists(
        subject
    )


def _cases(subject: str, may_have_none: bool) -> list[Case]:
    if not is_shape(subject):
        if not (layers := distinct_linears(subject)) and not may_have_none:
            raise Error(f"{subject} has no linear layer: no float or quantized matrix that is not an embedding table")
        return [Case(each.name, each.count, None, each.n, each.k, each.load, each.stored_as) for each in layers]
    found = re.fullmatch(r"([0-9]{1,18}|m)x([0-9]{1,18})x([0-9]{1,18})", subject.lower().replace("\u00d7", "x"))
    if found is None:
        raise Error(f"{subject!r:.60} is not a shape; write it as MxNxK, such as 384x3072x768")
    m = None if found[1] == "m" else require_count("M", int(found[1]), MAX_DIMENSION)
    n, k = (require_count(name, int(size), MAX_DIMENSION) for name, size in zip("NK", found.groups()[1:], strict=True))
    return [Case("random", 1, m, n, k, lambda: (random_array((n, k), numpy_dtype("f32"), k**-0.5, seed=1), None))]


def _check_memory(m: int, n: int, k: int) -> None:
    needed, present = (
        (m * k + n * k + m * n) * _BYTES_AN_ELEMENT,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"),
    )
    if needed > present:
        raise Error(f"checking and timing {m}x{n}x{k} needs about {needed >> 30} GiB; this machine has {present >> 30}")
