"""What is tuned: a group of GEMMs, without their epilogues, so that one result serves every layer of that shape."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..passes.machine.encodings import Encoding
from ..passes.machine.instruction import Tile

FEW_ROWS = 64  # up to here a model's time goes into reading its weights from memory


class RowRange(NamedTuple):
    least: int
    most: int | None
    samples: tuple[int, ...]  # the values of M that are timed: a typical one first

    def __str__(self) -> str:
        if self.most is None:
            return f"M from {self.least}"
        return f"M = {self.least}" + f" to {self.most}" * (self.most > self.least)


_CLASSES = (
    RowRange(1, 1, (1,)),
    RowRange(2, 4, (3, 2, 4)),
    RowRange(5, 16, (8, 5, 16)),
    RowRange(17, FEW_ROWS, (32, 17, FEW_ROWS)),
    RowRange(FEW_ROWS + 1, 256, (128, FEW_ROWS + 1, 256)),
    RowRange(257, None, (384, 257, 512)),
)


class Tunable(Protocol):
    """A problem, on any kind of target. Stored results are found by its `str`."""

    @property
    def m(self) -> int | None: ...

    @property
    def classes(self) -> tuple[RowRange, ...]: ...

    @property
    def weights(self) -> int:
        """The number of weights. A short budget goes to the problems with the most."""

    @property
    def has_constant_weights(self) -> bool: ...


P = TypeVar("P", bound=Tunable)


class MemberWeights(NamedTuple):
    """The weights of one GEMM of a group."""

    n: int
    encoding: Encoding
    block: int | None  # how much of K one scale covers, if not all
    given_as: str  # "N x K" or "K x N" for an input, and empty for a constant
    instruction: str  # with the tile, what the rules choose
    tile: Tile


@dataclass(frozen=True)
class Problem:
    products: int
    m: int | None
    k: int
    activations: str
    is_transposed: bool
    members: tuple[MemberWeights, ...]

    @property
    def classes(self) -> tuple[RowRange, ...]:
        return _CLASSES if self.m is None else (RowRange(self.m, self.m, (self.m,)),)

    @property
    def weights(self) -> int:
        return self.k * sum(member.n for member in self.members)

    @property
    def has_constant_weights(self) -> bool:
        return not all(member.given_as for member in self.members)

    def __str__(self) -> str:
        """Describes the problem. Stored results are found by this text, so it is part of their format."""
        weights = dict.fromkeys(each[1:4] for each in self.members)
        kinds = [each[1:4] for each in self.members] if len(weights) > 1 else weights
        spelled = (
            encoding.name + f" in blocks of {block}" * bool(block) + f" given as {given_as}" * bool(given_as)
            for encoding, block, given_as in kinds
        )
        shape = f"{self.m or 'M'}x{'+'.join(str(each.n) for each in self.members)}x{self.k}"
        batch, turned = f"{self.products} of " * (self.products > 1), " transposed" * self.is_transposed
        return f"{batch}{shape}, {self.activations}{turned} by {' and '.join(spelled)}"


class Site(NamedTuple, Generic[P]):
    """A group in a graph."""

    gemms: tuple[int, ...]
    problem: P | None  # None if more than M is dynamic, or it is experts' or in Winograd's form
    probe: str  # MLIR of the problem alone
