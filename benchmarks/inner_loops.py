"""Compiles each scheme for any CPU, and finds the micro-kernels' loops in the assembly. Nothing is run."""

import re
from typing import NamedTuple

import numpy as np

import gemmc
from gemmc import ops
from gemmc.arrays.dtypes import numpy_dtype
from gemmc.lowering import stages as lowering
from gemmc.machine import jit
from gemmc.machine.cpus import CPUS
from gemmc.machine.targets import resolve_target


class Scheme(NamedTuple):
    dtype: str
    bits: int | str | None = None
    group_size: int | None = None
    activations: str | None = None


DENSE = {
    "f32": Scheme("f32"),
    "bf16": Scheme("bf16"),
    "f16": Scheme("f16"),
    "u8 x s8": Scheme("u8", 8),
    "s8 x s8": Scheme("s8", 8),
}
SCHEMES = DENSE | {"w8": Scheme("bf16", 8), "w4": Scheme("bf16", 4, 32), "w4a8": Scheme("f32", 4, 32, "int8-block")}

# For each 128 bits of a vector instruction, and for the whole of a tile instruction at its full depth.
_PRODUCTS = {
    **dict.fromkeys(("mulps", "vfmadd", "fmla", "smlal", "smlal2"), 4),
    **dict.fromkeys(("pmaddwd", "vpmaddwd", "vdpbf16ps"), 8),
    **dict.fromkeys(("vpmaddubsw", "vpdpbusd", "sdot", "udot", "bfmmla"), 16),
    **dict.fromkeys(("smmla", "usmmla"), 32),
    "tdpbf16ps": 16 * 16 * 32,
    **dict.fromkeys(("tdpbusd", "tdpbssd"), 16 * 16 * 64),
}


class Loop(NamedTuple):
    lines: list[str]
    instruction: str

    def count(self, mnemonic: str) -> int:
        return sum(_mnemonic(line) == mnemonic for line in self.lines)

    @property
    def width(self) -> int:
        """In units of 128 bits."""
        line = next(line for line in self.lines if _mnemonic(line) == self.instruction)
        return 4 if "%zmm" in line else 2 if "%ymm" in line else 1

    @property
    def products(self) -> int:
        return self.count(self.instruction) * self.width * _PRODUCTS[self.instruction]

    @property
    def spills(self) -> int:
        """Instructions that touch the stack, for registers of any kind."""
        return sum(bool(re.search(r"\(%r[sb]p|\[sp", line)) for line in self.lines)


def _mnemonic(line: str) -> str:
    return re.sub(r"(?<=vfmadd)\d+ps", "", line.replace("{vex}", "").split()[0])


def graph_of(scheme: Scheme, n: int, k: int) -> gemmc.Graph:
    graph, w = gemmc.Graph(), np.ones((n, k), np.float32)
    x = graph.input("x", ("M", k), scheme.dtype)
    if scheme.bits is None:
        graph.output(ops.linear(x, w.astype(numpy_dtype(scheme.dtype))))
        return graph
    x = ops.dequantize(x, 0.5) if scheme.dtype in ("u8", "s8") else x
    graph.output(
        ops.linear(x, gemmc.quantize_weight(w, scheme.bits, scheme.group_size), activations=scheme.activations)
    )
    return graph


def assembly_and_loops(graph: gemmc.Graph, target: str, cpu: str, threads: int = 1) -> tuple[str, list[Loop]]:
    """As `target` is compiled on `cpu`. The loops are the innermost ones that have the selected instruction."""
    chosen = resolve_target(target, threads, CPUS[cpu])
    kernel = lowering.build(lowering.source_of(graph, chosen, {}))
    program, remarks = kernel.program, kernel.remarks
    asm = "".join(jit.assembly(each, chosen.features) for each in program.llvm_ir)
    selected = [_mnemonic(re.split(r"[.,]", each.text)[0]) for each in remarks if each.topic == "instruction"]
    blocks = re.finditer(r"^(\.?LBB\w+):\n((?:\t(?!j|b[.\t]|[ct]bn?z).*\n)+\t\S+\t(?:.*, )?\1)\n", asm, re.MULTILINE)
    loops = [Loop(block[2].splitlines(), name) for block in blocks for name in dict.fromkeys(selected)]
    return asm, [loop for loop in loops if loop.count(loop.instruction)]
