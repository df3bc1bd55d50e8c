"""Calls on PyTorch's tensors, through a real driver. They run only where PyTorch has an NVIDIA GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpus import compile_on, has_device, small
from helpers import assert_close, optional, random

import gemmc
from gemmc import ops


@pytest.fixture
def torch():
    if not has_device("sm_80") or not optional("torch").cuda.is_available():
        pytest.skip("PyTorch has no NVIDIA GPU")
    return optional("torch")


@pytest.fixture
def graph(rng):
    graph = gemmc.Graph()
    y = ops.linear(graph.input("x", ("M", 256), "f16"), random(rng, (256, 256), "f16", 0.06))
    graph.output(y * graph.input("scale", (), "f16"))
    return graph


def test_each_threads_calls_go_on_its_own_stream(torch, graph, rng):
    layer = compile_on(graph, "sm_80", small("sm_80", split=2))

    def call(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            late, given = torch.zeros(x.shape, dtype=torch.half, device="cuda"), torch.from_numpy(x).cuda()
            torch.cuda._sleep(10**7)
            return layer(late.copy_(given), 2.0, out=late).cpu().numpy()

    inputs = [random(rng, (1 + 9 * number, 256), "f16") for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(call, inputs), strict=True):
            assert_close(y, gemmc.reference(graph, x, np.float16(2)))


def test_a_captured_call_outlives_its_layer(torch, graph, rng):
    layer, x = compile_on(graph, "sm_80", small("sm_80", split=2)), torch.zeros(5, 256, dtype=torch.half, device="cuda")
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        y = layer(x, 0.5)
    del layer
    gc.collect()
    for given in random(rng, (2, 5, 256), "f16"):
        x.copy_(torch.from_numpy(given))
        captured.replay()
        assert_close(y.cpu().numpy(), gemmc.reference(graph, given, np.float16(0.5)))
