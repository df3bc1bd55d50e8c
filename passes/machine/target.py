"""What the passes know about the machine. It travels in the IR, as the module attribute `gemmc.target`."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

from ..core.errors import Error, require_count
from ..core.limits import MAX_DIMENSION, MAX_THREADS
from .blocking import Budgets
from .encodings import Encoding
from .formats import Format
from .instruction import FP8_LOOKUP_FEATURE, Instruction
from .instructions import INSTRUCTIONS

ATTRIBUTE = "gemmc.target"
GPU_ATTRIBUTE = "gemmc.gpu"  # in its place

# Features have LLVM's names. Each architecture has one that all its CPUs have.
BASELINES = {"x86_64": "sse2", "aarch64": "neon"}
AVX2 = ("sse2", "avx2", "fma", "f16c", "bmi2")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
AMX = ("amx-tile", "amx-int8", "amx-bf16")

# What each is used only together with. Few rows on AMX take the vector instructions.
_COMPANIONS = {
    "sse2": (),
    **dict.fromkeys((*AVX2[1:], "avxvnni"), AVX2),
    **dict.fromkeys((*AVX512[len(AVX2) :], "avx512vnni", "avx512vbmi", "avx512bf16"), AVX512),
    **dict.fromkeys(AMX, (*AVX512, "avx512vnni", "avx512bf16", *AMX)),
    **dict.fromkeys(("neon", "dotprod", "i8mm", "bf16"), ("neon",)),
}


def usable(features: Collection[str]) -> tuple[str, ...]:
    """Returns the features that gemmc has a use for, in a fixed order."""
    return tuple(name for name, others in _COMPANIONS.items() if {name, *others} <= set(features))


def architecture_of(features: Collection[str]) -> str:
    return next(name for name, baseline in BASELINES.items() if baseline in features)


@dataclass(frozen=True)
class Target:
    name: str
    features: tuple[str, ...]  # that the machine code may use
    instructions: tuple[str, ...]  # best first
    budgets: tuple[int, int, int, int]  # the fields of `blocking.Budgets`
    threads: int
    decode_cost: int  # multiply-accumulate slots that one instruction of decoding takes away
    emulated: tuple[str, ...] = ()  # those of the instructions for which plain code stands in
    has_slow_loads: bool = False  # whether, beside two 512-bit FMAs, a cycle has room for only one load
    most_streams: int = 4  # that a core gains from reading at once
    spares_caches: bool = False  # whether a non-temporal prefetch is as quick as another, and evicts less
    pads_rows: bool = True  # whether rows that share cache sets cost more than copying them apart
    has_slow_permutes: bool = False  # whether one of floats across a register takes as long as four shuffles of bytes
    has_quick_denormals: bool = False  # whether an FMA takes them at full speed. Intel's cores stall for each.

    def __post_init__(self) -> None:
        features = set(self.features)
        if features != set(usable(features)) or len(features & set(BASELINES.values())) != 1:
            raise Error(f"the features of the target {self.name!r} are not those of any CPU that gemmc knows")
        for name in (*self.instructions, *self.emulated):
            if name not in INSTRUCTIONS or not (name in self.emulated or set(INSTRUCTIONS[name].features) <= features):
                raise Error(f"the target {self.name!r} has no instruction {name!r}")
        for budget in Budgets(*self.budgets):
            require_count("a cache budget", budget, MAX_DIMENSION)
        require_count("the thread count", self.threads, MAX_THREADS)
        require_count("the count of streams", self.most_streams, 4)
        require_count("one more than the decode cost", self.decode_cost + 1, 100)

    @property
    def architecture(self) -> str:
        return architecture_of(self.features)

    @property
    def lanes(self) -> int:
        """How many f32 a vector register holds."""
        return max(each.lanes for each in INSTRUCTIONS.values() if set(each.features) <= set(self.features))

    @property
    def registers(self) -> int:
        """How many vector registers it has."""
        return max(each.registers for each in INSTRUCTIONS.values() if set(each.features) <= set(self.features))

    def gains_without_converting(self, instruction: Instruction) -> bool:
        """Whether a block's sums are better biased into floats. With AVX2's adds, every vector pipe is busy anyway."""
        converts_on_fma_ports = self.decode_cost == 1 and "fma" in self.features  # as Intel's cores do
        return converts_on_fma_ports if instruction.accumulates else instruction.lanes == 8

    def as_run(self, instruction: Instruction) -> Instruction:
        """Returns the record that vector code is written from. Emulated tiles keep a lookup that the CPU has."""
        if instruction.name in self.emulated and not (instruction.on_tiles and "avx512bf16" in self.features):
            return instruction.in_plain_code()
        if not self.has_slow_permutes:
            instruction = dataclasses.replace(instruction, plane_lookup=None)
        if not self.has_quick_denormals:
            instruction = dataclasses.replace(instruction, for_denormals=None)
        return instruction if FP8_LOOKUP_FEATURE in self.features else dataclasses.replace(instruction, fp8_lookup=None)

    def instruction_for(self, lhs: Format, *rhs: Encoding, with_tiles: bool = True) -> Instruction | None:
        """Picks the best instruction for activations in the format `lhs` and weights in any of the encodings `rhs`."""
        records = (INSTRUCTIONS[name] for name in self.instructions if with_tiles or not INSTRUCTIONS[name].on_tiles)
        return next((record for record in records if any(record.takes(lhs, each) for each in rhs)), None)

    def to_fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        try:
            return cls(**fields)
        except TypeError:
            names = ", ".join(field.name for field in dataclasses.fields(cls))
            raise Error(f"the module needs the attribute {ATTRIBUTE}, with the fields {names}") from None
