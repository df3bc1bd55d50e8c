"""The targets that the tests run, how each is run on this machine, and which instruction each must use."""

import re

from exported import QEMU_CPUS, ExportedLayer

import gemmc
from gemmc.machine.cpus import TARGETS
from gemmc.machine.host import host
from gemmc.machine.targets import is_allowed_here

NATIVE = [name for name, features in TARGETS.items() if host().features.issuperset(features)]
UNDER_QEMU = [name for name in QEMU_CPUS if name not in NATIVE]

# Those with a float instruction of their own, and those with an integer one.
FLOAT_TARGETS = [name for name in TARGETS if name not in ("avx-vnni", "avx512-vnni", "neon-dot")]
INTEGER_TARGETS = [name for name in TARGETS if name != "avx512-bf16"]

DOTS = "so few columns are dot products"  # in `explain()`
BF16_DOTS = {"avx512-bf16": "vdpbf16ps", "amx": "tdpbf16ps", "neon-i8mm": "bfmmla"}
# For u8 activations, for s8, and for s8 by int4. `vpmaddubsw` would saturate on anything but nibbles.
_INTEGER_DOTS = {
    "x86-64": ("pmaddwd",) * 3,
    **dict.fromkeys(("avx2", "avx512"), ("vpmaddwd", "vpmaddwd", "vpmaddubsw")),
    **dict.fromkeys(("avx-vnni", "avx512-vnni", "avx512-bf16"), ("vpdpbusd",) * 3),
    "amx": ("tdpbusd", "tdpbssd", "tdpbssd"),
    "neon": ("smlal",) * 3,
    "neon-dot": ("udot", "sdot", "sdot"),
    "neon-i8mm": ("usmmla", "smmla", "smmla"),
}


def best_here(targets):
    """The last of them that `"host"` may use: this CPU has it, and `GEMMC_TARGET` allows it."""
    return [name for name in targets if is_allowed_here(name)][-1]


def compile_for(graph, target, threads=None, *, blocking=None):
    """A layer that runs here: natively, as a C program under qemu, or with the instructions that it lacks emulated."""
    if target in UNDER_QEMU:
        return ExportedLayer(graph, target, threads, blocking=blocking)
    return gemmc.compile(graph, target, threads, blocking=blocking, emulate=target not in NATIVE)


def assert_instruction(layer, target, dtype):
    plain = "fmla" if "neon" in target else "mulps" if target == "x86-64" else "vfmadd231ps"
    wanted = BF16_DOTS.get(target, plain) if dtype == "bf16" else plain
    if DOTS in (explained := layer.explain()):  # which are in f32, whatever a panel would have taken
        assert f"instruction  {wanted}" in explained
        _assert_in_code(layer, target, plain, set(BF16_DOTS.values()) - {wanted})
    else:
        _assert_runs(layer, target, wanted, BF16_DOTS.values())


def assert_integer_instruction(layer, target, activations, bits=8, block=None):
    """The target's best, and no float product in its place. Blocks under 32 are not for a matrix unit."""
    target = "avx512-vnni" if target == "amx" and block and block < 32 else target
    wanted = _INTEGER_DOTS[target][0 if activations == "u8" else 1 if bits == 8 else 2]
    _assert_runs(layer, target, wanted, {"vpmaddubsw", *BF16_DOTS.values()})


def _assert_runs(layer, target, wanted, others):
    explained = layer.explain()
    assert f"instruction  {wanted}" in explained or f" queries: {wanted}" in explained
    if wanted.startswith("tdp"):
        # A layer that can only ever have a few rows is all vector code.
        tiled = (
            wanted in layer.asm() if "emulated" not in explained else "x86.amx.tile_mul" in layer.ir("outline-tiles")
        )
        assert tiled or (re.search(r"M = (\w+)", explained)[1].isdigit() and "for up to 4 rows" in explained)
        return
    _assert_in_code(layer, target, wanted, others)


def _assert_in_code(layer, target, wanted, others):
    if re.search(rf"emulated .*{wanted}", layer.explain()):  # test_code.py checks the real code
        return
    asm = layer.asm()
    register = (
        "v"
        if "neon" in target
        else "%xmm"
        if target == "x86-64"
        else "%ymm"
        if target in ("avx2", "avx-vnni")
        else "%zmm"
    )
    assert re.search(rf"\s{wanted.replace('231', '...')}2?\t.*{register}", asm)
    assert not any(other in asm for other in others if other != wanted)
    assert ("zmm" in asm) == (register == "%zmm")
