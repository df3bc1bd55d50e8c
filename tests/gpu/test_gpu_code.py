"""The machine code for each GPU, as its maker's formats and assembler see it."""

import io
import itertools
import re
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import tool
from gpus import every_scalar_op, small
from helpers import DTYPES, linear_graph, optional
from matrix import IS_WHOLE_MATRIX, sampled

import gemmc
from gemmc import ops
from gemmc.gpu import backends
from gemmc.passes.gpu.machine.instances import Instance
from gemmc.passes.gpu.machine.machines import GPUS

ARCHITECTURES = "gfx90a", "gfx942", "sm_80", "sm_90"


def names_in(layer):
    return [Instance.named(name) for name in re.findall(r"\w+_split\d+", layer.explain())]


def amd_kernels(code):
    """Their metadata, by name."""
    [note] = optional("elftools.elf.elffile").ELFFile(io.BytesIO(code)).get_section_by_name(".note").iter_notes()
    return {each[".name"]: each for each in optional("msgpack").unpackb(note["n_descdata"])["amdhsa.kernels"]}


def assemble(layer, gpu, folder):
    """Each kernel's spilled bytes."""
    [ptxas] = [Path(each, "bin", "ptxas") for each in optional("nvidia.cuda_nvcc").__path__]
    (folder / "layer.ptx").write_bytes(layer._compiled.code)
    target = re.search(rf"target ({gpu}a?)", layer._compiled.code.decode())[1]
    command = [ptxas, "--verbose", "--warning-as-error", f"-arch={target}", "layer.ptx", "-o", "layer.cubin"]
    report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    assert "Performance Loss" not in report  # as when it makes each `wgmma` wait for the last
    found = re.findall(r"properties for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", report)
    return {name: int(stack) + int(spilled) for name, stack, spilled in found}


def graph_of(kind, dtype, rows="M"):
    graph = gemmc.Graph()
    if kind == "square":
        graph.output(ops.linear(graph.input("x", (4096, 4096), dtype), graph.input("w", (4096, 4096), dtype)))
    elif kind == "ragged":
        graph.output(ops.silu(graph.input("x", (3001, 2046), dtype) @ graph.input("w", (2046, 2999), dtype)))
    else:
        zero_points = np.arange(4096 * 16).reshape(4096, 16) % 16
        codes, scales = np.zeros((4096, 2048), np.uint8), np.ones((4096, 16), np.float16)
        weights, bias = gemmc.QuantizedWeight(codes, scales, zero_points, bits=4), np.ones(4096, DTYPES[dtype])
        graph.output(ops.gelu(ops.linear(graph.input("x", (rows, 2048), dtype), weights, bias)))
    return graph


# Each kind in both dtypes for each vendor, and on each architecture in one of them.
DEFAULTS = [
    *((gpu, "int4", "f16") for gpu in ("gfx90a", "sm_80")),
    *((gpu, kind, "bf16") for gpu in ("gfx90a", "sm_80") for kind in ("square", "ragged")),
    *((gpu, kind, "f16") for gpu in ("gfx942", "sm_90") for kind in ("square", "ragged")),
    *((gpu, "int4", "bf16") for gpu in ("gfx942", "sm_90")),
]
EVERY_DEFAULT = list(itertools.product(ARCHITECTURES, ("square", "ragged", "int4"), ("f16", "bf16")))


@sampled
@pytest.mark.parametrize(("gpu", "kind", "dtype"), EVERY_DEFAULT if IS_WHOLE_MATRIX else DEFAULTS)
def test_the_defaults_have_their_matrix_instruction_and_spill_nothing(gpu, kind, dtype, tmp_path):
    layer = gemmc.compile(graph_of(kind, dtype, "M" if gpu in ("gfx942", "sm_80") else 1), gpu)
    instances = names_in(layer)
    gemms = [frame.name for frame in layer._program.frames if frame.shared_bytes]  # not one that adds slices of K
    if gpu.startswith("sm"):
        spills, text = assemble(layer, gpu, tmp_path), layer._compiled.code.decode()
        assert spills.keys() >= set(gemms) and not any(spills.values())
        for each in instances:
            by_warpgroups = f"wgmma.mma_async.sync.aligned.m64n{each.warp_tile[1]}k16.f32.{dtype}.{dtype}"
            by_warps = f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32"
            assert (by_warpgroups if each.by_warpgroups else by_warps) in text
        assert kind != "square" or (("wgmma" if gpu == "sm_90" else "ldmatrix") in text and "cp.async.cg" in text)
        return
    assert re.search(rf"v_mfma_f32_\w+?_?{dtype}", layer.asm())
    kernels = amd_kernels(layer._compiled.code)
    for name, instance in zip(gemms, instances, strict=True):
        kernel = kernels[name]
        assert kernel[".vgpr_spill_count"] == kernel[".sgpr_spill_count"] == kernel[".private_segment_fixed_size"] == 0
        assert kernel[".group_segment_fixed_size"] == instance.shared_bytes(GPUS[gpu]) <= 64 << 10
        assert kernel[".max_flat_workgroup_size"] == instance.threads(GPUS[gpu]) and kernel[".vgpr_count"] <= 512
        registers = int(re.search(rf"{name}: (\d+) registers, .* 0 bytes spilled", layer.explain())[1])
        assert 0 <= registers - kernel[".vgpr_count"] < 8


@sampled
@pytest.mark.parametrize("kind", ["ragged", "int4", "scalars"])
def test_the_spirv_is_valid(kind, tmp_path):
    """PoCL reads much that another driver would refuse."""
    graph = every_scalar_op() if kind == "scalars" else graph_of(kind, "f16", 1)
    (tmp_path / "layer.spv").write_bytes(gemmc.compile(graph, "opencl")._compiled.code)
    validator = tool(str(Path(sys.prefix, "pocl/bin/spirv-val")))
    done = subprocess.run([validator, "--target-env", "opencl2.2", tmp_path / "layer.spv"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_spirv_does_not_depend_on_earlier_compiles():
    """In one process, LLVM would give a quarter of these a label twice."""
    layer = gemmc.compile(linear_graph(gemmc.quantize_weight(np.ones((4, 64), np.float32), 8, 32), rows=1), "opencl")
    assert {backends.code(layer._program.kernels, GPUS["opencl"]) for _ in range(12)} == {layer._compiled.code}


def compiled(gpu, instance):
    return gemmc.compile(linear_graph(np.ones((256, 1024), np.float16), dtype="f16"), gpu, instance=str(instance))


def test_the_code_object_is_linked_as_the_loader_needs():
    layer = compiled("gfx942", small("gfx942", split=2))
    code, elf = layer._compiled.code, optional("elftools.elf.elffile").ELFFile
    linked, unlinked = (
        elf(io.BytesIO(each)) for each in (code, backends.relocatable(layer._program.kernels, GPUS["gfx942"]))
    )
    assert (linked["e_type"], linked["e_flags"], linked["e_ident"]["EI_ABIVERSION"]) == (
        "ET_DYN",
        unlinked["e_flags"],
        3,
    )
    assert linked.get_section_by_name(".text").data() == unlinked.get_section_by_name(".text").data()
    [dynamic], symbols = linked.iter_segments("PT_DYNAMIC"), linked.get_section_by_name(".symtab")
    for frame in layer._program.frames:
        [entry], [descriptor] = (symbols.get_symbol_by_name(frame.name + suffix) for suffix in ("", ".kd"))
        assert linked.get_section_by_name(".hash").get_symbol(frame.name)["st_value"] == entry["st_value"]
        assert dynamic.get_symbol_by_name(f"{frame.name}.kd")[0]["st_value"] == descriptor["st_value"]
        [at] = linked.address_offsets(descriptor["st_value"], 64)
        assert descriptor["st_value"] + struct.unpack_from("<q", code, at + 16)[0] == entry["st_value"]
        assert entry["st_value"] % 256 == 0
        assert len(amd_kernels(code)[frame.name][".args"]) == len(frame.addresses) + sum(frame.addresses)


def hot_loop(layer):
    """A letter for each write, load, read, matrix instruction and change of priority."""
    loop = re.search(r"^(\.LBB\w+):(?:(?!^\.LBB).)*?v_mfma(?:(?!^\.LBB).)*?s_cbranch\w* \1$", layer.asm(), re.S | re.M)
    letters = {"ds_write": "w", "global_load": "g", "ds_read": "r", "v_mfma": "M", "s_setprio": "p"}
    return "".join(letters[each] for each in re.findall("|".join(letters), loop[0]))


def test_the_two_schedulers_lay_out_the_hot_loop_differently():
    intrawave, interwave = (
        hot_loop(compiled("gfx942", small("gfx942", block=(128, 128, 32), padded="m", scheduler=each)))
        for each in ("intrawave", "interwave")
    )
    assert len(re.findall("wM+gM*", intrawave)) == 4 and "MrrM" in intrawave and "p" not in intrawave
    assert interwave.count("p" + "M" * 8 + "p") == 2


@pytest.mark.parametrize("gpu", ["gfx942", "sm_80"])
def test_padding_k_converts_nothing(gpu):
    graph = gemmc.Graph()
    graph.output(ops.cast(ops.linear(graph.input("x", (64, 200), "f16"), np.ones((64, 200), np.float16)), "f32"))
    text = gemmc.compile(graph, gpu, instance=str(small(gpu))).asm()
    assert not re.search(r"cvt\S*f16", text)


def test_no_mma_sinks_into_a_branch_that_only_some_lanes_take():
    """LLVM does not mark it convergent, and with one row only a guarded store uses its result."""
    graph = linear_graph(np.ones((64, 32), np.float16), dtype="f16", rows=1)
    instance = small("sm_80", block=(16, 64, 32), warps=(1, 2, 1), padded="m", epilogue="direct")
    text = gemmc.compile(graph, "sm_80", instance=str(instance)).asm()
    assert text.rindex("mma.sync") < re.search(r"@!?%p\d+ bra", text).start()


def test_an_emulated_layer_shows_the_real_assembly():
    graph = linear_graph(np.ones((8, 8), np.float16), dtype="f16", rows=2)
    assert gemmc.compile(graph, "sm_90", emulate=True).asm() == gemmc.compile(graph, "sm_90").asm()
