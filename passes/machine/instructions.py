"""The multiply-accumulate instructions, one record each. A target takes the first that it has and that fits."""

import itertools
from functools import partial
from typing import Any

from .instruction import ForDenormals, Instruction, Pairs


def _pairs(activations: str, weights: str) -> Pairs:
    return frozenset(itertools.product(activations.split(), weights.split()))


_SMALL = "u4 u5 u6"  # which are the same byte, whether that is signed or not
_INTEGERS = f"s8 u8 s4 s5 s6 {_SMALL}"
_TO_BF16 = _pairs("bf16 fp8", f"bf16 fp8 {_INTEGERS}")
_TO_F32 = _pairs("f32 bf16 f16 fp8 s8 u8", "f32 bf16 f16 fp8") | _pairs("f32 bf16 f16 fp8", _INTEGERS)
_TO_S16 = _pairs("u8 s8", f"s8 u8 {_SMALL}") | _pairs("s16", "s16")
_SIGNED, _UNSIGNED, _U8_BY_S8 = _pairs("s8", f"s8 {_SMALL}"), _pairs("u8", f"u8 {_SMALL}"), _pairs("u8", f"s8 {_SMALL}")
_MIXED_SIGNS = _U8_BY_S8 | _pairs("s8", f"u8 {_SMALL}")
_UNSATURATED = _pairs("s8", _SMALL)  # with full bytes of weights, the 16-bit sum of two products would saturate
_PSHUFB_256, _PSHUFB_512, _TBL = "llvm.x86.avx2.pshuf.b", "llvm.x86.avx512.pshuf.b.512", "llvm.aarch64.neon.tbl1"
_PMADDUBSW_256 = "llvm.x86.avx2.pmadd.ub.sw"

_F32: dict[str, Any] = {"operand": "f32", "accepts": _TO_F32, "group": 1}
_BF16: dict[str, Any] = {"operand": "bf16", "accepts": _TO_BF16}
_X86_BF16: dict[str, Any] = {
    **_BF16,
    "group": 2,
    "lookup": "llvm.x86.avx512.permvar.hi.512",
    "fp8_lookup": "llvm.x86.avx512.vpermi2var.qi.512",
}
_I8: dict[str, Any] = {"operand": "i8", "accumulator": "i32"}
_ARM_I8: dict[str, Any] = {**_I8, "byte_lookup": _TBL}
_I16: dict[str, Any] = {"operand": "i16", "accepts": _TO_S16, "accumulator": "i32"}
_VNNI: dict[str, Any] = {**_I8, "group": 4, "unsigned_first": True}
_PMADDUBSW: dict[str, Any] = {**_VNNI, "accepts": _UNSATURATED, "chains": 2, "accumulates": False}
_PMADDWD: dict[str, Any] = {**_I16, "group": 2, "chains": 2, "accumulates": False}

_tmm = partial(Instruction, lanes=16, registers=8, rows=16, depth=16, tiles=((32, 32),))
_zmm = partial(Instruction, lanes=16, registers=32, tiles=((6, 64), (8, 48), (5, 80), (12, 32), (8, 32), (8, 16)))
# 4x24 would need all 16 registers, and LLVM then spills one.
_ymm = partial(Instruction, lanes=8, registers=16, tiles=((6, 16), (8, 8)))
_xmm = partial(Instruction, lanes=4, registers=16, tiles=((4, 8),))
_neon = partial(Instruction, lanes=4, registers=32, reach=4, tiles=((5, 16), (7, 12), (8, 8)))
# Two of these instructions, each on 2x2 sums, make one step of 2 rows by 4 lanes.
_mmla = partial(Instruction, lanes=4, registers=32, rows=2, reach=2, tiles=((6, 16),))

_AMX = (
    _tmm("tdpbf16ps", **_X86_BF16, features=("amx-bf16",)),
    _tmm("tdpbusd", **_I8, accepts=_U8_BY_S8, group=4, features=("amx-int8",), byte_lookup=_PSHUFB_512),
    _tmm("tdpbssd", **_I8, accepts=_SIGNED, group=4, features=("amx-int8",), byte_lookup=_PSHUFB_512),
)

_X86_FLOAT = (
    _zmm("vdpbf16ps.512", **_X86_BF16, features=("avx512bf16",), intrinsic="llvm.x86.avx512bf16.dpbf16ps.512"),
    # Unrolling counts most while the core's other hardware thread takes half of the issue slots.
    _zmm("vfmadd231ps.512", **_F32, features=("avx512f",), lookup="llvm.x86.avx512.permvar.sf.512", unroll=2),
    # Twelve FMAs a step leave a 4-wide core no slots for the loop's own instructions.
    _ymm(
        "vfmadd231ps.256",
        **_F32,
        features=("fma",),
        unroll=4,
        half_lookup="llvm.x86.avx2.permps",
        plane_lookup=_PSHUFB_256,
        bf16_lookup=_PSHUFB_256,
        for_denormals=ForDenormals("llvm.x86.sse.stmxcsr", "llvm.x86.sse.ldmxcsr", _PMADDUBSW_256),
    ),
    _xmm("mulps.128", **_F32, features=("sse2",), accumulates=False),
)

# Its layers are quick enough that the weights often still come from L3.
_vpdpbusd_512 = partial(
    _zmm,
    **_VNNI,
    features=("avx512vnni",),
    intrinsic="llvm.x86.avx512.vpdpbusd.512",
    byte_lookup=_PSHUFB_512,
    fetch_slots=0.5,
    parameter_slots=1,
)

_X86_INTEGER = (
    _vpdpbusd_512("vpdpbusd.512", accepts=_MIXED_SIGNS, unroll=4),
    # For a few rows on weights that were packed for `tdpbssd`. It takes a second dot to undo the change of sign.
    _vpdpbusd_512("vpdpbusd.512.signed", accepts=_pairs("s8", "s8")),
    _ymm(
        "vpdpbusd.256",
        **_VNNI,
        accepts=_MIXED_SIGNS,
        features=("avxvnni",),
        intrinsic="llvm.x86.avx512.vpdpbusd.256",
        byte_lookup=_PSHUFB_256,
    ),
    _zmm(
        "vpmaddubsw.512",
        **_PMADDUBSW,
        features=("avx512bw",),
        intrinsic="llvm.x86.avx512.pmaddubs.w.512",
        widening="llvm.x86.avx512.pmaddw.d.512",
        byte_lookup=_PSHUFB_512,
    ),
    _zmm(
        "vpmaddwd.512",
        **_PMADDWD,
        features=("avx512bw",),
        intrinsic="llvm.x86.avx512.pmaddw.d.512",
        byte_lookup=_PSHUFB_512,
    ),
    _ymm(
        "vpmaddubsw.256",
        **_PMADDUBSW,
        features=("avx2",),
        intrinsic=_PMADDUBSW_256,
        widening="llvm.x86.avx2.pmadd.wd",
        byte_lookup=_PSHUFB_256,
    ),
    _ymm("vpmaddwd.256", **_PMADDWD, features=("avx2",), intrinsic="llvm.x86.avx2.pmadd.wd", byte_lookup=_PSHUFB_256),
    _xmm("pmaddwd.128", **_PMADDWD, features=("sse2",), intrinsic="llvm.x86.sse2.pmadd.wd"),
)

_ARM = (
    _mmla(
        "bfmmla",
        **_BF16,
        group=4,
        features=("bf16",),
        intrinsic="llvm.aarch64.neon.bfmmla",
        lookup=_TBL,
    ),
    _neon("fmla", **_F32, features=("neon",)),
    _mmla("smmla", **_ARM_I8, accepts=_SIGNED, group=8, features=("i8mm",), intrinsic="llvm.aarch64.neon.smmla"),
    _mmla("usmmla", **_ARM_I8, accepts=_U8_BY_S8, group=8, features=("i8mm",), intrinsic="llvm.aarch64.neon.usmmla"),
    _neon("sdot", **_ARM_I8, accepts=_SIGNED, group=4, features=("dotprod",), intrinsic="llvm.aarch64.neon.sdot"),
    _neon("udot", **_ARM_I8, accepts=_UNSIGNED, group=4, features=("dotprod",), intrinsic="llvm.aarch64.neon.udot"),
    _neon("smlal", **_I16, group=1, features=("neon",)),
)

INSTRUCTIONS: dict[str, Instruction] = {each.name: each for each in (*_AMX, *_X86_FLOAT, *_X86_INTEGER, *_ARM)}
