"""What a compiled function takes and gives, as plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .sizes import Shape, Size, Sum, evaluate, factors, names_in, sources, spell

LAYER = "layer"
PREPARE = "layer_prepare"  # computes the layer's constants from the user's, once
WORKSPACE_SUFFIX = "_workspace"  # `layer_workspace(sizes...)` is the bytes that `layer` needs
KERNEL = "gemmc.kernel"  # on a function that those two call
GEMMS = "gemmc.gemms"  # on such a call: the number in the graph of each of the kernel's GEMMs

FAULTS = "gemmc.faults"  # on a function that checks its data: what it means by returning 1, 2 and so on
SIZE = "size"  # the dtype of an input that is only its length, which a call gives as an int

Role = Literal["input", "constant", "output"]


class Floor(NamedTuple):
    """What each call must keep to: `size >= least`."""

    size: Size
    least: int
    purpose: str  # what needs that, such as "a convolution"

    @property
    def condition(self) -> str:
        match factors(self.size):
            case 1, (Sum(added, taken),):
                return f"{Sum(taken + (self.least,) * (self.least > 0), ())} <= {Sum(added, ())}"
        return f"{self.size} >= {self.least}"


@dataclass(frozen=True)
class Argument:
    name: str
    role: Role
    dtype: str
    shape: Shape
    in_place: tuple[str, ...] = ()  # for an output, the inputs that may be the very same memory
    limits: tuple[tuple[Size, int], ...] = ()  # depths of integer products, each with the most that cannot overflow
    floors: tuple[Floor, ...] = ()
    is_updated: bool = False  # whether it is an input that a call writes to, as to a cache

    def __str__(self) -> str:
        if self.dtype == SIZE:
            return f"{self.name}: int"
        return f"{self.name}: " * (self.role == "input") + f"{self.dtype}{spell(self.shape)}"


@dataclass(frozen=True)
class Signature:
    """In C: `void name(void **tensors, void **constants, int64_t size..., void *workspace, parallel_for)`."""

    name: str
    arguments: tuple[Argument, ...]
    faults: tuple[str, ...] = ()  # with any, it returns an int64_t: 0, or the number of the one that stopped it
    # The dynamic sizes in order, each with the input, the axis and the factor that give it.
    sizes: dict[str, tuple[int, int, int]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Python 3.11's `cached_property` has a lock, which a fork could leave held.
        object.__setattr__(self, "sizes", sources(argument.shape for argument in self.with_role("input")))

    def with_role(self, role: Role) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role == role]

    def at_least(self, sizes: dict[str, int]) -> dict[str, int]:
        """Raises those values of the dynamic sizes until a call would take them."""
        sizes, floors = dict(sizes), [floor for argument in self.arguments for floor in argument.floors]
        for size, least, _ in floors * 3:  # to raise one name may break another floor
            for name in names_in(size):
                if (short := least - evaluate(size, sizes, int)) > 0:
                    raised = sizes | {name: sizes[name] + short}
                    sizes = raised if evaluate(size, raised, int) >= least - short else sizes
        return sizes
