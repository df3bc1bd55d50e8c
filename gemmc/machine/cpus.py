"""The named targets, and the CPUs that LLVM's names stand for."""

from ..passes.machine.target import AMX, AVX2, AVX512
from .host import Host

_AVX512_BF16 = (*AVX512, "avx512vnni", "avx512bf16")

TARGETS = {
    "x86-64": ("sse2",),
    "avx2": AVX2,
    "avx-vnni": (*AVX2, "avxvnni"),
    "avx512": AVX512,
    "avx512-vnni": (*AVX512, "avx512vnni"),
    "avx512-bf16": _AVX512_BF16,
    "amx": (*_AVX512_BF16, *AMX),
    "neon": ("neon",),
    "neon-dot": ("neon", "dotprod"),
    "neon-i8mm": ("neon", "dotprod", "i8mm", "bf16"),
}

# The best target, the vendor, KiB of L1 and L2 for a core, and LLVM's names. The first of a target is typical of it.
_FAMILIES = (
    ("x86-64", "other", 32, 256, "x86-64-v2 core2 penryn nehalem westmere sandybridge ivybridge"),
    ("x86-64", "other", 24, 512, "silvermont goldmont goldmont-plus tremont"),
    ("x86-64", "amd", 16, 512, "k8 amdfam10 btver1 btver2 bdver1 bdver2 bdver3"),
    ("avx2", "other", 32, 256, "x86-64-v3 haswell broadwell skylake"),
    ("avx2", "other", 32, 512, "knl knm"),
    ("avx2", "amd", 32, 512, "bdver4 znver1 znver2 znver3"),
    ("avx-vnni", "other", 48, 1280, "alderlake raptorlake meteorlake arrowlake arrowlake-s lunarlake pantherlake"),
    ("avx-vnni", "other", 48, 2048, "wildcatlake"),
    ("avx-vnni", "other", 32, 1024, "gracemont grandridge sierraforest clearwaterforest"),
    ("avx512", "other", 32, 1024, "x86-64-v4 skylake-avx512"),
    ("avx512", "other", 32, 256, "cannonlake"),
    ("avx512-vnni", "other", 32, 1024, "cascadelake"),
    ("avx512-vnni", "other", 48, 1280, "icelake-server tigerlake"),
    ("avx512-vnni", "other", 48, 512, "icelake-client rocketlake"),
    ("avx512-bf16", "amd", 32, 1024, "znver4 znver5"),
    ("avx512-bf16", "other", 32, 1024, "cooperlake novalake"),
    ("amx", "other", 48, 2048, "sapphirerapids emeraldrapids graniterapids graniterapids-d diamondrapids"),
    ("neon", "arm", 32, 512, "cortex-a53 cortex-a57 cortex-a72 cortex-a73 thunderx2t99 a64fx"),
    ("neon", "arm", 32, 256, "cortex-a34 cortex-a35 carmel falkor kryo thunderx thunderx3t110"),
    ("neon", "arm", 64, 2048, "apple-a7 apple-a8 apple-a9 apple-a10 apple-a11 apple-a12"),
    ("neon-dot", "arm", 64, 1024, "neoverse-n1 cortex-x1c"),
    ("neon-dot", "arm", 32, 256, "neoverse-e1 cortex-a65 cortex-a65ae cortex-a76ae cortex-a78ae cortex-a78c"),
    ("neon-dot", "arm", 64, 512, "cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-x1 tsv110"),
    ("neon-dot", "arm", 128, 3072, "apple-a13 apple-a14 apple-m1"),
    ("neon-i8mm", "arm", 64, 1024, "neoverse-v1 neoverse-n2 neoverse-n3 grace cobalt-100 cortex-x2 cortex-x3"),
    ("neon-i8mm", "arm", 64, 2048, "neoverse-v2 neoverse-v3 ampere1 ampere1a ampere1b cortex-x4 cortex-x925 oryon-1"),
    ("neon-i8mm", "arm", 64, 1024, "neoverse-512tvb neoverse-v3ae ampere1c gb10 olympus c1-pro c1-premium c1-ultra"),
    ("neon-i8mm", "arm", 32, 256, "cortex-a510 cortex-a520 cortex-a710 cortex-a715 cortex-a720 cortex-a725"),
    ("neon-i8mm", "arm", 128, 3072, "apple-a15 apple-a16 apple-a17 apple-a18 apple-m2 apple-m3 apple-m4 apple-m5"),
)

CPUS = {
    name: Host(name, vendor, frozenset(TARGETS[target]), {1: l1 << 10, 2: l2 << 10})
    for target, vendor, l1, l2, names in _FAMILIES
    for name in names.split()
}


def typical_cpu(target: str) -> Host:
    return next(cpu for cpu in CPUS.values() if cpu.features == set(TARGETS[target]))
