"""The way from a call to each driver. CUDA's and HIP's are stand-ins; OpenCL's is real."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from exported import C_SOURCES, tool
from gpus import compile_on, has_device, need_opencl, small
from helpers import assert_is_product, linear_graph, optional, random, run_python
from matrix import sampled

import gemmc
from gemmc.gpu import dlpack
from gemmc.gpu.opening import open_device
from gemmc.machine.targets import GPU_TARGETS
from gemmc.passes.gpu.machine.machines import GPUS

W = random(np.random.default_rng(1), (24, 40))


def run_on_a_fake_driver(scenario, gpu, tmp_path):
    """Returns what the scenario prints."""
    if sys.platform != "linux":
        pytest.skip("the drivers are Linux's")
    optional("cuda.bindings")
    library = "libcuda.so.1" if gpu.startswith("sm_") else "libamdhip64.so"
    build = [tool("gcc"), "-shared", "-fPIC", f"-Wl,-soname,{library}", "-o", tmp_path / library]
    subprocess.run([*build, C_SOURCES / "fake_driver.c"], check=True)
    command = [sys.executable, C_SOURCES.with_name("fake_driver.py"), tmp_path / library, gpu, scenario]
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"])
def test_every_kind_of_call_through_the_drivers_own_interface(gpu, tmp_path):
    run_on_a_fake_driver("calls", gpu, tmp_path)


@sampled
@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"])
def test_a_captured_graph_keeps_what_it_reads_until_it_is_destroyed(gpu, tmp_path):
    run_on_a_fake_driver("graphs", gpu, tmp_path)


@sampled
@pytest.mark.parametrize("gpu", ["sm_80", "gfx942"])
def test_a_timed_burst_is_one_replay_of_a_graph(gpu, tmp_path):
    run_on_a_fake_driver("bursts", gpu, tmp_path)


def test_kernels_fit_the_shared_memory_of_the_device_that_is_present(tmp_path):
    assert "and a block has 99" in run_on_a_fake_driver("shared_memory", "sm_90", tmp_path)


def test_kernels_fit_an_opencl_devices_local_memory(monkeypatch, rng):
    need_opencl()
    device, x = open_device(GPUS["opencl"], False), random(rng, (300, 40))
    monkeypatch.setattr(device, "shared_bytes", 4096)
    layer = gemmc.compile(linear_graph(W, rows=300), "opencl")
    assert 0 < max(frame.shared_bytes for frame in layer._program.frames) <= 4096
    assert_is_product(layer(x), x, W, "f32")
    monkeypatch.setattr(device, "shared_bytes", 128)
    with pytest.raises(gemmc.Error, match=r"no instance that fits opencl with 0\.125 KiB of shared memory"):
        gemmc.compile(linear_graph(W, rows=300), "opencl")


@pytest.mark.parametrize("gpu", GPU_TARGETS[:4])
def test_with_no_driver_only_a_call_fails(gpu):
    if has_device(gpu):
        pytest.skip("there is one")
    layer = gemmc.compile(linear_graph(W.astype(np.float16), dtype="f16", rows=3), gpu)
    assert gpu in layer.asm() and "cannot run here" in layer.explain()
    with pytest.raises(
        gemmc.Error, match=f"code for {gpu} cannot run here: .*(driver|HIP|cuda-bindings).*emulate=True"
    ):
        layer(np.ones((3, 40), np.float16))
    with pytest.raises(gemmc.Error, match="tuning times the code, but"):
        gemmc.compile(linear_graph(W.astype(np.float16), dtype="f16"), gpu, tune=True)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("os.environ['OCL_ICD_VENDORS'] = sys.argv[1]", "there is no OpenCL device"),
        ("sys.modules['pyopencl'] = None", "pyopencl is not installed; it comes with gemmc's extra [opencl]"),
    ],
)
def test_with_no_opencl_only_a_call_fails(setup, message, tmp_path):
    optional("pyopencl")
    script = f"""
import os, sys, numpy as np, gemmc
{setup}
graph = gemmc.Graph()
graph.output(gemmc.ops.linear(graph.input("x", (1, 4)), np.ones((4, 4), np.float32)))
layer = gemmc.compile(graph, "opencl")
assert "OpEntryPoint Kernel" in layer.asm()
try:
    layer(np.ones((1, 4), np.float32))
except gemmc.Error as error:
    print(error)
"""
    assert message in run_python(script, str(tmp_path))


def test_threads_share_a_layer(rng):
    layer = compile_on(linear_graph(W), "opencl", small("opencl", split=2))
    inputs = [random(rng, (1 + number % 50, 40)) for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(layer, inputs), strict=True):
            assert_is_product(y, x, W, "f32")


def test_mlir_loads_after_pocl_has_made_its_own_llvm_global():
    """As it does when the first layer came from the cache, or the program uses OpenCL itself."""
    need_opencl()
    script = """
import numpy as np, pyopencl, gemmc
[platform.get_devices() for platform in pyopencl.get_platforms()]
graph = gemmc.Graph()
graph.output(graph.input("x", (3,)) * 7)
print(*(gemmc.compile(graph, target)(np.ones(3, np.float32)) for target in ("opencl", "host")))
"""
    assert run_python(script, env=os.environ | {"GEMMC_CACHE": "0"}) == "[7. 7. 7.] [7. 7. 7.]\n"


def test_a_fork_gets_a_message_and_not_a_hang():
    need_opencl()
    script = """
import os, numpy as np, gemmc
graph = gemmc.Graph()
graph.output(graph.input("x", (4,)) * 2)
layer, x = gemmc.compile(graph, "opencl"), np.ones(4, np.float32)
if not os.fork():
    try:
        layer(x)
    except gemmc.Error as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(layer(x))
"""
    assert run_python(script).endswith("start workers by spawn\n[2. 2. 2. 2.]\n")


def test_pytorchs_tensors_are_read_as_dlpack_lays_them_out():
    """On the CPU, where the structures are the same."""
    torch, cpu = optional("torch"), (dlpack.DL_CPU, 0)
    tensor = torch.zeros(4, 6, dtype=torch.bfloat16)[1:]
    assert dlpack.current_stream(tensor, cpu) == 0 and dlpack.current_stream(np.zeros(1), cpu) is None
    assert dlpack.borrow(tensor, "x", cpu, 0)[:4] == (tensor.data_ptr(), (3, 6), "bf16", True)
    assert dlpack.empty_like(tensor, (2, 3), "fp8").dtype == torch.float8_e4m3fn
    for wrong, message in (
        (tensor.T, "contiguous"),
        (tensor.double(), "float64"),
        (torch.ones(1).requires_grad_(), "detach"),
    ):
        with pytest.raises(gemmc.Error, match=message):
            dlpack.borrow(wrong, "x", cpu, 0)
