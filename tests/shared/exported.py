"""Exported layers as C programs: built with gcc and, for another architecture, run under qemu."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import gemmc

C_SOURCES = Path(__file__).parent / "c"
NUMPY = {"f32": "float32", "bf16": ml_dtypes.bfloat16, "f16": "float16", "fp8": ml_dtypes.float8_e4m3fn}
NUMPY |= {"u8": "uint8", "s8": "int8", "s32": "int32", "s64": "int64", "bool": "bool"}
_FAULT = 3  # the driver's status when the layer returns an error

# The least CPU that has each target, so that an instruction from a later one traps.
QEMU_CPUS = {"neon": "cortex-a53", "neon-dot": "neoverse-n1", "neon-i8mm": "max,sve=off"}


def tool(name):
    if not shutil.which(name):
        (pytest.fail if os.environ.get("GEMMC_TEST_NO_SKIPS") else pytest.skip)(f"{name} is not installed")
    return name


def toolchain(target):
    return "aarch64-linux-gnu-" if target in QEMU_CPUS and platform.system() == "Linux" else ""


def build(folder, target, *arguments):
    """Links with libc, libm and pthreads alone, and returns the command that runs the result."""
    program, is_foreign = Path(folder, "program"), bool(toolchain(target))
    command = [tool(toolchain(target) + "gcc"), "-Wall", "-Wextra", "-Werror", "-I.", "-o", program, *arguments]
    done = subprocess.run(
        [*command, "-lm", "-pthread", *["-static"] * is_foreign], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [tool("qemu-aarch64"), "-cpu", QEMU_CPUS[target], program] if is_foreign else [program]


class ExportedLayer:
    """Stands in for a `gemmc.Layer`. All that it knows of the layer, it reads in the header."""

    def __init__(self, graph, target, threads=None, *, blocking=None, trap_tiles=False):
        self._temporary, self.target = tempfile.TemporaryDirectory(), target
        self.folder = Path(self._temporary.name)
        gemmc.export(graph, self.folder, target=target, threads=threads, blocking=blocking)
        self.header = (self.folder / "layer.h").read_text()
        found = re.findall(r"^ \* (in|output)\w+ +(\w+)\[(.*?)\]", self.header, re.MULTILINE)
        self.inputs, self.outputs = (
            [(NUMPY[dtype], shape.split(", ") if shape else []) for kind, dtype, shape in found if kind == role]
            for role in ("in", "output")
        )
        self.updated = ["updated" in each for each in re.findall(r"^ \* in\w+ +\w+\[.*", self.header, re.MULTILINE)]
        self.sizes = re.findall(r"^ \* dim\w+ +the size (\S+)", self.header, re.MULTILINE)
        tensors, sizes = [f"t[{i}]" for i in range(len(found))], [f"s[{i}]" for i in range(len(self.sizes))]
        lists = [f"-DTENSORS={','.join(tensors + sizes)}", f"-DSIZES={','.join(sizes)}"]
        trap = ["-DTRAP_TILES", "-O1", "-fwrapv", C_SOURCES / "trap_tiles.c"] * trap_tiles
        self.command = build(self.folder, target, *lists, C_SOURCES / "driver.c", "layer.o", *trap)

    def __call__(self, *inputs, out=None):
        given, inputs = (
            [each for each in inputs if type(each) is int],
            [each for each in inputs if type(each) is not int],
        )
        arrays = [np.asarray(array, dtype) for array, (dtype, _) in zip(inputs, self.inputs, strict=True)]
        axes = zip(
            (size for _, shape in self.inputs for size in shape), (n for a in arrays for n in a.shape), strict=True
        )
        known = dict(axes)
        known |= zip([size for size in self.sizes if size not in known], given, strict=True)
        results = [
            np.empty([known[size] if size in known else eval(size, dict(known)) for size in shape], dtype)
            for dtype, shape in self.outputs
        ]
        counts = len(arrays), len(arrays + results), *(a.nbytes for a in arrays + results), *map(known.get, self.sizes)
        command = [*self.command, self.folder / "layer.weights", *map(str, counts)]
        done = subprocess.run(command, input=b"".join(a.tobytes() for a in arrays), capture_output=True, timeout=300)
        if done.returncode == _FAULT:
            raise gemmc.Error(done.stderr.decode())
        assert done.returncode == 0, done.stderr
        self.stderr, start = done.stderr.decode(), 0
        for array, is_updated in zip(arrays, self.updated, strict=True):
            if is_updated:
                array[...] = np.frombuffer(done.stdout, array.dtype, array.size, start).reshape(array.shape)
            start += array.nbytes
        for result, given in zip(results, out if isinstance(out, tuple) else [out] * len(results), strict=True):
            result[...] = np.frombuffer(done.stdout, result.dtype, result.size, start).reshape(result.shape)
            start += result.nbytes
            if given is not None:
                given[...] = result
        return out if out is not None else results[0] if len(results) == 1 else tuple(results)

    def explain(self):
        return self.header

    def asm(self):
        command = [tool(toolchain(self.target) + "objdump"), "-d", "--no-show-raw-insn", self.folder / "layer.o"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
