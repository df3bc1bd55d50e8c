"""Puts each target's inner loop through llvm-mca. Every figure is modelled: none of this code is run.

    python -m benchmarks.model          # LLVM_MCA names the program, if it is not llvm-mca-22

The loop is that of the tallest register tile, for a layer of 3072 x 768 weights and many rows. The
peak is the model's figure for the multiply-accumulate instruction alone, with the adds that it needs.

- Memory, decoding a panel and rescaling between blocks are outside the loop. Spills are counted at every height.
- AMX's cells show only that the loop has nothing else in its way. With scales for groups of 32, the rescale takes
  longer than the multiplies.
- The Sapphire Rapids model has one 512-bit FMA a cycle; the Xeons have two.
- Int8 on Zen 3 is reported as short of its peak, at 66%. Its multiply and add fill all four vector pipes, and in the
  model each broadcast takes one too. A real Zen 3 runs it at 93%. Tiles of 3x24 and 2x32 model better, but ran 10%
  slower on Zen 4.
- Arm's matrix loops are compiled without paired loads, which the model charges three slots.
- `x86-64` is not tuned, and its f16 and int4 loops spill.
"""

import argparse
import os
import re
import subprocess

from gemmc.machine.cpus import CPUS, TARGETS

from .inner_loops import DENSE, SCHEMES, Loop, assembly_and_loops, graph_of

_MODELS = {
    "sapphirerapids": ("x86-64", "avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"),
    "znver3": ("x86-64", "avx2"),
    "neoverse-v2": ("neon", "neon-dot", "neon-i8mm"),
}
_TRIPS = 200
_LEAST_SHARE = 0.85
# LLVM has no timings for AMX. These are the cycles between instructions that Intel's optimization manual gives.
_TILE_MULTIPLY, _TILE_LOAD, _ISSUE_WIDTH = 16, 8, 6

_ALONE = {
    "mulps": "vmulps %xmm14, %xmm15, %xmm13\nvaddps %xmm13, %xmm{sum}, %xmm{sum}",
    "pmaddwd": "vpmaddwd %xmm14, %xmm15, %xmm13\nvpaddd %xmm13, %xmm{sum}, %xmm{sum}",
    "vfmadd": "vfmadd231ps %R14, %R15, %R{sum}",
    "vdpbf16ps": "vdpbf16ps %R14, %R15, %R{sum}",
    "vpdpbusd": "{vex} vpdpbusd %R14, %R15, %R{sum}",
    "vpmaddwd": "vpmaddwd %R14, %R15, %R13\nvpaddd %R13, %R{sum}, %R{sum}",
    "vpmaddubsw": "vpmaddubsw %R14, %R15, %R13\nvpaddw %R13, %R{sum}, %R{sum}",
    "fmla": "fmla v{sum}.4s, v30.4s, v31.4s",
    "smlal": "smlal v{sum}.4s, v30.4h, v31.4h",
    "bfmmla": "bfmmla v{sum}.4s, v30.8h, v31.8h",
    **{name: f"{name} v{{sum}}.4s, v30.16b, v31.16b" for name in ("sdot", "udot", "smmla", "usmmla")},
}


def _cycles(lines: list[str], cpu: str) -> float:
    triple = "aarch64" if "neon" in CPUS[cpu].features else "x86_64"
    command = [os.environ.get("LLVM_MCA", "llvm-mca-22"), f"-mtriple={triple}", f"-mcpu={cpu}"]

    def total(trips: int) -> int:
        done = subprocess.run(
            [*command, f"-iterations={trips}"], input="\n".join(lines), capture_output=True, text=True, check=True
        )
        return int(re.findall(r"Total Cycles: +(\d+)", done.stdout)[0])

    return (total(2 * _TRIPS) - total(_TRIPS)) / _TRIPS  # which leaves out filling the pipeline


def _rates(loop: Loop, cpu: str) -> tuple[float, float]:
    """Multiply-accumulates for each cycle, of the loop and of its instruction alone."""
    count = loop.count(loop.instruction)
    if loop.instruction.startswith("tdp"):
        cycles = max(count * _TILE_MULTIPLY, loop.count("tileloadd") * _TILE_LOAD, len(loop.lines) / _ISSUE_WIDTH)
        return loop.products / cycles, loop.products / count / _TILE_MULTIPLY
    sums = range(24 if "neon" in CPUS[cpu].features else 12)
    template = _ALONE[loop.instruction].replace("%R", "%zmm" if loop.width == 4 else "%ymm")
    alone = [template.format(sum=each, vex="{vex}" * (loop.width == 2)) for each in sums]
    return loop.products / _cycles(loop.lines, cpu), loop.products / count * len(sums) / _cycles(alone, cpu)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=[name for name in TARGETS if name != "x86-64"])
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    arguments = parser.parse_args()
    print("Modelled multiply-accumulates for each cycle, and their share of the instruction's peak\n")
    print(f"| Model | Target | {' | '.join(arguments.schemes)} | Spills |\n{'|---' * (len(arguments.schemes) + 3)}|")
    failures = []
    for cpu, targets in _MODELS.items():
        for target in filter(arguments.targets.__contains__, targets):
            cells, spills = [], 0
            for name in arguments.schemes:
                loops = assembly_and_loops(graph_of(SCHEMES[name], 3072, 768), target, cpu)[1]
                # Of two that are as dense, the later is the one for many rows.
                rate, peak = _rates(max(reversed(loops), key=lambda loop: loop.products / len(loop.lines)), cpu)
                spills += (here := sum(loop.spills for loop in loops))
                cells.append(f"{rate:.1f} ({rate / peak:.0%})")
                failures += [f"{target}, {name} on {cpu}: {here} spills"] * bool(here)
                is_short = name in DENSE and rate < _LEAST_SHARE * peak
                failures += [f"{target}, {name} on {cpu}: {rate / peak:.0%} of peak"] * is_short
            print(f"| {cpu} | `{target}` | {' | '.join(cells)} | {spills} |", flush=True)
    print("", *failures or [f"No loop spills, and each dense one reaches {_LEAST_SHARE:.0%} of peak."], sep="\n")
    return bool(failures)


if __name__ == "__main__":
    raise SystemExit(main())
