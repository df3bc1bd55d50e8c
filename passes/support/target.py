"""What the passes know about the machine. It travels in the IR, as the module attribute `gemmc.target`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from .blocking import Budgets
from .errors import Error, require_count
from .instructions import INSTRUCTIONS, Instruction
from .limits import MAX_DIMENSION, MAX_THREADS

ATTRIBUTE = "gemmc.target"

AVX2 = ("avx2", "fma", "f16c", "bmi2")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
FEATURES = (*AVX512, "avxvnni", "avx512vnni", "avx512vbmi", "avx512bf16")


@dataclass(frozen=True)
class Target:
    name: str
    features: tuple[str, ...]
    instructions: tuple[str, ...]  # best first
    budgets: tuple[int, int, int]  # the fields of `blocking.Budgets`
    threads: int
    decode_cost: int  # multiply-accumulate slots that one instruction of decoding takes away

    def __post_init__(self) -> None:
        if not set(AVX2) <= set(self.features) <= set(FEATURES):
            raise Error(f"a target has the features {', '.join(AVX2)}, and none but {', '.join(FEATURES)}")
        for name in self.instructions:
            if name not in INSTRUCTIONS or not set(INSTRUCTIONS[name].features) <= set(self.features):
                raise Error(f"the target {self.name!r} has no instruction {name!r}")
        for budget in Budgets(*self.budgets):
            require_count("a cache budget", budget, MAX_DIMENSION)
        require_count("the thread count", self.threads, MAX_THREADS)
        require_count("one more than the decode cost", self.decode_cost + 1, 100)

    @property
    def lanes(self) -> int:
        """How many f32 a vector register holds."""
        return 16 if "avx512f" in self.features else 8

    def instruction_for(self, lhs: str, *rhs: str) -> Instruction | None:
        """The best that multiplies activations in the format `lhs` by weights in any of the formats `rhs`."""
        records = (INSTRUCTIONS[name] for name in self.instructions)
        return next((record for record in records if any((lhs, each) in record.accepts for each in rhs)), None)

    def to_fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        try:
            return cls(**fields)
        except TypeError:
            names = ", ".join(field.name for field in dataclasses.fields(cls))
            raise Error(f"the module needs the attribute {ATTRIBUTE}, with the fields {names}") from None
