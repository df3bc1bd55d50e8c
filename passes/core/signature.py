"""What a compiled function takes and gives, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from .sizes import Shape, Size, names_in, sources, spell

LAYER = "layer"
PREPARE = "layer_prepare"  # computes the layer's constants from the user's, once
WORKSPACE_SUFFIX = "_workspace"  # `layer_workspace(sizes...)` is the bytes that `layer` needs
KERNEL = "gemmc.kernel"  # on a function that those two call
GEMMS = "gemmc.gemms"  # on such a call: the number in the graph of each of the kernel's GEMMs

Role = Literal["input", "constant", "output"]


@dataclass(frozen=True)
class Argument:
    name: str
    role: Role
    dtype: str
    shape: Shape
    in_place: tuple[str, ...] = ()  # for an output, the inputs that may be the very same memory
    limits: tuple[tuple[Size, int], ...] = ()  # depths of integer products, each with the most that cannot overflow
    floors: tuple[tuple[Size, int], ...] = ()  # sizes, each with the least that holds a convolution's kernel

    def __str__(self) -> str:
        return f"{self.name}: " * (self.role == "input") + f"{self.dtype}{spell(self.shape)}"


@dataclass(frozen=True)
class Signature:
    """In C: `void name(void **tensors, void **constants, int64_t size..., void *workspace, parallel_for)`."""

    name: str
    arguments: tuple[Argument, ...]
    # The dynamic sizes in order, each with the input, the axis and the factor that give it.
    sizes: dict[str, tuple[int, int, int]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Python 3.11's `cached_property` has a lock, which a fork could leave held.
        object.__setattr__(self, "sizes", sources(argument.shape for argument in self.with_role("input")))

    def with_role(self, role: Role) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role == role]

    def at_least(self, sizes: dict[str, int]) -> dict[str, int]:
        """Raises those values of the dynamic sizes until a call would take them."""
        floors = [floor for argument in self.arguments for floor in argument.floors]
        return {name: max([n, *(low for size, low in floors if name in names_in(size))]) for name, n in sizes.items()}
