"""How a CPU reports each feature. `host.py` and exported headers both ask in these ways."""

from typing import NamedTuple


class Cpuid(NamedTuple):
    leaf: int
    subleaf: int
    register: int  # 0 to 3 for eax, ebx, ecx and edx
    bit: int
    state: int  # the bits of XCR0 by which the system says that it saves the registers


class ArmFlag(NamedTuple):
    word: int  # for Linux's `getauxval`
    bit: int
    sysctl: str  # on macOS


_YMM, _ZMM, _TMM = 0x6, 0xE6, 0x60000
_HWCAP, _HWCAP2 = 16, 26

X86 = {
    "avx2": Cpuid(7, 0, 1, 5, _YMM),
    "fma": Cpuid(1, 0, 2, 12, _YMM),
    "f16c": Cpuid(1, 0, 2, 29, _YMM),
    "bmi2": Cpuid(7, 0, 1, 8, 0),
    "avxvnni": Cpuid(7, 1, 0, 4, _YMM),
    "avx512f": Cpuid(7, 0, 1, 16, _ZMM),
    "avx512bw": Cpuid(7, 0, 1, 30, _ZMM),
    "avx512dq": Cpuid(7, 0, 1, 17, _ZMM),
    "avx512vl": Cpuid(7, 0, 1, 31, _ZMM),
    "avx512vnni": Cpuid(7, 0, 2, 11, _ZMM),
    "avx512vbmi": Cpuid(7, 0, 2, 1, _ZMM),
    "avx512bf16": Cpuid(7, 1, 0, 5, _ZMM),
    "amx-tile": Cpuid(7, 0, 3, 24, _TMM),
    "amx-int8": Cpuid(7, 0, 3, 25, _TMM),
    "amx-bf16": Cpuid(7, 0, 3, 22, _TMM),
}

ARM = {
    "dotprod": ArmFlag(_HWCAP, 20, "hw.optional.arm.FEAT_DotProd"),
    "i8mm": ArmFlag(_HWCAP2, 13, "hw.optional.arm.FEAT_I8MM"),
    "bf16": ArmFlag(_HWCAP2, 14, "hw.optional.arm.FEAT_BF16"),
}

# Linux faults on a tile instruction until the process has made this system call:
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
TILE_PERMISSION = (158, 0x1023, 18)
