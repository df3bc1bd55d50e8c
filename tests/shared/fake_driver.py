"""A driver for a GPU that is not there, behind the real C interfaces. Its kernels run in the emulator.

It checks what a real one would: a current device, the sizes of a launch, and that addresses are its own.
A capture records a stream's work with the addresses that it was given, and reads them only when it is replayed.
`python fake_driver.py LIBRARY TARGET SCENARIO` loads it, in a process of its own, and runs one of the `SCENARIOS`.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import sys
import time
import traceback
from dataclasses import dataclass, field

import numpy as np
import pytest
from helpers import DTYPES, assert_close, random

import gemmc
from gemmc import ops
from gemmc.commands.main import main as command
from gemmc.gpu import cuda, timing
from gemmc.gpu.options import GpuOptions
from gemmc.gpu.problem import GpuProblem
from gemmc.gpu.tuning import GpuSpace
from gemmc.passes.gpu.machine.instances import Instance, Workload
from gemmc.passes.machine.choices import Choice, Schedule
from gemmc.tuning.space import Sample

_SAME = {
    "ModuleLaunchKernel": "LaunchKernel",
    "Malloc": "MemAlloc",
    "Free": "MemFree",
    "MallocAsync": "MemAllocAsync",
    "FreeAsync": "MemFreeAsync",
    "StreamCreateWithFlags": "StreamCreate",
    "StreamGetCaptureInfo_v2": "StreamGetCaptureInfo",
}
STREAM, GRAPH = 0x7700, 0x8800
# The KiB of shared memory that a block may ask for, by compute capability.
SHARED = {80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 120: 99, 121: 99}


def put(address, value, type=ctypes.c_int64):
    type.from_address(address).value = value


def low(word):
    return word & 0xFFFFFFFF


@dataclass
class Graph:
    nodes: list = field(default_factory=list)
    temporaries: list = field(default_factory=list)
    user_objects: list = field(default_factory=list)


class Driver:
    def __init__(self, path, is_cuda):
        self.is_cuda, self.memory, self.log, self.faults, self.capture_mode = is_cuda, {}, [], [], 0
        self.contexts, self.functions, self.limits, self.kernels, self.is_full = 0, [None], {}, {}, False
        self.capability, self.version, self.modules, self.user_objects, self.graph = (
            86,
            70_000_000,
            [False],
            [None],
            None,
        )
        self.captured = []
        self.hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int64))(self.dispatch)
        ctypes.c_void_p.in_dll(ctypes.CDLL(path), "hook").value = ctypes.cast(self.hook, ctypes.c_void_p).value

    def dispatch(self, name, arguments):
        name = name.decode().removeprefix("cu").removeprefix("hip")
        method = getattr(self, name := _SAME.get(name, name))
        try:
            assert self.contexts or not self.is_cuda or not name.startswith(("Mem", "Module", "Launch", "Stream"))
            return method(*arguments[: method.__code__.co_argcount - 1]) or 0
        except Exception:
            self.faults.append(traceback.format_exc())
            return 1

    def rest_of(self, address):
        [found] = [each[address - start :] for start, each in self.memory.items() if 0 <= address - start < each.size]
        return found

    def allocate(self, size):
        raw = np.full(size + 256, 0xFF, np.uint8)
        aligned = raw[-raw.ctypes.data % 256 :][:size]
        return self.memory.setdefault(aligned.ctypes.data, aligned)

    def Init(self):
        pass

    SetDevice = Init

    def ThreadExchangeStreamCaptureMode(self, mode):
        mode = ctypes.c_int.from_address(mode)
        mode.value, self.capture_mode = self.capture_mode, mode.value

    def GetDevice(self, result):
        put(result, 0, ctypes.c_int)

    DeviceGet = CtxGetDevice = GetDevice

    def DeviceGetName(self, name):
        ctypes.memmove(name, b"Fake GPU\0", 9)

    def DeviceGetAttribute(self, result, attribute):
        known = {75: self.capability // 10, 76: self.capability % 10, 97: SHARED[self.capability] << 10}
        put(result, known[low(attribute)], ctypes.c_int)

    def RuntimeGetVersion(self, result):
        put(result, self.version, ctypes.c_int)

    def DevicePrimaryCtxRetain(self, result):
        put(result, 1)

    def CtxGetCurrent(self, result):
        put(result, min(self.contexts, 1))

    def CtxPushCurrent(self):
        self.contexts += 1

    def CtxPopCurrent(self):
        self.contexts -= 1

    def StreamSynchronize(self, stream):
        assert not self.graph
        self.log.append(("wait", stream))

    def StreamGetCaptureInfo(self, stream, status, number, graph):
        assert stream == STREAM  # asking about the default stream fails during another's capture
        put(status, bool(self.graph), ctypes.c_int)
        put(graph, GRAPH)

    def UserObjectCreate(self, result, argument, destructor, references, flags):
        assert low(flags) == 1
        self.user_objects.append([low(references), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor), argument])
        put(result, len(self.user_objects) - 1)

    def GraphRetainUserObject(self, graph, user_object, references, flags):
        assert (graph, low(references), low(flags)) == (GRAPH, 1, 0)
        self.user_objects[user_object][0] += 1
        self.graph.user_objects.append(user_object)

    def UserObjectRelease(self, user_object, references):
        self.user_objects[user_object][0] -= low(references)
        left, destructor, argument = self.user_objects[user_object]
        if not left:
            destructor(argument)

    def enqueue(self, what, stream, work):
        self.log.append((what, stream))
        self.graph.nodes.append(work) if self.graph and stream == STREAM else work()

    @contextlib.contextmanager
    def capture(self):
        self.graph = Graph()
        yield self.graph
        self.graph = None

    def StreamCreate(self, result):
        put(result, STREAM)

    StreamDestroy = GraphDestroy = Init

    def StreamBeginCapture(self, stream, mode):
        assert (stream, low(mode)) == (STREAM, 2)
        self.graph = Graph()

    def StreamEndCapture(self, stream, result):
        self.captured.append(self.graph)
        self.graph = None
        put(result, len(self.captured))

    def GraphInstantiateWithFlags(self, result, graph):
        put(result, graph)

    def GraphLaunch(self, executable, stream):
        self.log.append(("replay", stream))
        replay(self.captured[executable - 1])

    def GraphExecDestroy(self, executable):
        self.destroy(self.captured[executable - 1])

    def destroy(self, graph):
        for address in graph.temporaries:
            del self.memory[address]
        for user_object in graph.user_objects:
            self.UserObjectRelease(user_object, 1)

    def ModuleLoadData(self, result, image):
        assert b".target sm_" in ctypes.string_at(image) if self.is_cuda else ctypes.string_at(image, 4) == b"\x7fELF"
        self.modules.append(True)
        put(result, len(self.modules) - 1)

    def ModuleUnload(self, module):
        self.modules[module] = False
        self.log.append(("unload", 0))

    def ModuleGetFunction(self, result, module, name):
        self.functions.append((module, self.kernels.get(ctypes.string_at(name).decode())))
        put(result, len(self.functions) - 1)

    def FuncSetAttribute(self, function, attribute, value):
        assert low(attribute) == 8  # the most dynamic shared memory
        assert low(value) <= SHARED[self.capability] << 10
        self.limits[function] = low(value)

    def LaunchKernel(self, function, x, y, z, threads, height, depth, shared, stream, parameters, extra):
        module, kernel = self.functions[function]
        assert [*map(low, (y, z, threads, height, depth)), extra] == [1, 1, kernel.frame.threads, 1, 1, 0]
        assert low(shared) == kernel.frame.shared_bytes * self.is_cuda == self.limits.get(function, 0)
        pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
        values = (pointers[at][0] for at in range(1000))
        words = [next(values) + next(values) if is_address else next(values) for is_address in kernel.frame.addresses]
        assert all(word % 16 == 0 for word, is_one in zip(words, kernel.frame.addresses, strict=True) if is_one)

        def run():
            assert self.modules[module], "the module was unloaded"
            kinds = kernel.frame.addresses
            kernel.launch(low(x), [self.rest_of(w) if a else w for w, a in zip(words, kinds, strict=True)])

        self.enqueue("launch", stream, run)

    def MemAlloc(self, result, size):
        if self.is_full:
            return 2
        return put(result, self.allocate(size).ctypes.data)

    MemAllocAsync = MemAlloc

    def MemFree(self, address):
        assert self.capture_mode == 2  # any other would end a capture that is under way
        del self.memory[address]

    def MemFreeAsync(self, address):
        self.graph.temporaries.append(address) if self.graph else self.memory.pop(address)

    def store(self, destination, values):
        self.rest_of(destination)[: values.nbytes] = values.view(np.uint8)

    def fill(self, dtype, destination, value, count, stream):
        self.enqueue("fill", stream, lambda: self.store(destination, np.full(count, low(value)).astype(dtype)))

    def MemsetD8Async(self, destination, value, count, stream):
        self.fill(np.uint8, destination, value, count, stream)

    def MemsetD16Async(self, destination, value, count, stream):
        self.fill(np.uint16, destination, value, count, stream)

    def MemsetD32Async(self, destination, value, count, stream):
        self.fill(np.uint32, destination, value, count, stream)

    def MemcpyHtoDAsync(self, destination, source, size, stream):
        self.enqueue(
            "upload", stream, lambda: self.store(destination, np.frombuffer(ctypes.string_at(source, size), "u1"))
        )

    def MemcpyDtoHAsync(self, destination, source, size, stream):
        ctypes.memmove(destination, self.rest_of(source)[:size].tobytes(), size)
        self.log.append(("download", stream))

    def MemcpyDtoDAsync(self, destination, source, size, stream):
        self.enqueue("copy", stream, lambda: self.store(destination, self.rest_of(source)[:size]))

    def learn(self, graph, target):
        twin = gemmc.compile(graph, target, emulate=True)
        self.kernels = {kernel.frame.name: kernel for kernel in twin._executable._kernels}

    def took(self, call):
        self.log.clear()
        return call(), self.log.copy()


def tensor_types(driver):
    """A library of the array API on that device, and one that also tells its current stream, as PyTorch does."""

    class Tensor:
        device, streams = (2 if driver.is_cuda else 10, 0), []

        def __init__(self, array):
            self.array = array

        @classmethod
        def empty(cls, shape, dtype, device=None, skip=0):
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            return cls(driver.allocate(size + skip)[skip:].view(dtype).reshape(shape))

        @classmethod
        def of(cls, array, skip=0):
            tensor = cls.empty(array.shape, array.dtype, skip=skip)
            tensor.array[...] = array
            return tensor

        def __array_namespace__(self):
            return type(self)

        def __dlpack_device__(self):
            return self.device

        def __dlpack__(self, stream, max_version):
            assert driver.contexts or not driver.is_cuda  # as PyTorch requires
            self.streams.append(stream)
            return self.array.__dlpack__(max_version=max_version)

    tell = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(
        lambda *a: put(a[2], STREAM) or 0
    )
    table = (ctypes.c_uint64 * 7)(1, *[0] * 5, ctypes.cast(tell, ctypes.c_void_p).value)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))

    class Telling(Tensor):
        kept = tell, table, b"dlpack_exchange_api"
        __dlpack_c_exchange_api__ = make(table, kept[2], None)

    return Tensor, Telling


def calls(driver, target):
    rng, graph = np.random.default_rng(0), gemmc.Graph()
    x, residual = graph.input("x", ("M", 256), "f16"), graph.input("r", ("M", 256), "f16")
    graph.output(ops.linear(x, gemmc.quantize_weight(random(rng, (256, 256), scale=0.06), 4, 32)) + residual)
    scaling = gemmc.Graph()
    scaling.output(scaling.input("s", ()) * scaling.input("x", (4,)))
    driver.learn(scaling, target)
    y = gemmc.compile(scaling, target)(2.0, tensor_types(driver)[1].of(np.ones(4, np.float32)))
    assert y.array.tolist() == [2] * 4
    driver.learn(graph, target)
    exercise(driver, graph, target, random(rng, (5, 256), "f16"), random(rng, (5, 256), "f16"))


def exercise(driver, graph, target, x, r):
    gc.collect()
    others = set(driver.memory)
    layer, expected = gemmc.compile(graph, target), gemmc.reference(graph, x, r)
    assert "Fake GPU" in layer.explain()
    weights = set(driver.memory) - others

    y, log = driver.took(lambda: layer(x, r))
    assert_close(y, expected)
    assert [what for what, _ in log if what != "launch"] == ["upload", "upload", "download", "wait"]
    assert set(driver.memory) == weights | others
    assert_close(pickle.loads(pickle.dumps(layer))(x, r), expected)
    gc.collect()
    assert set(driver.memory) == weights | others

    Tensor, Telling = tensor_types(driver)
    y, log = driver.took(lambda: layer(Telling.of(x), Telling.of(r)))
    assert_close(y.array, expected)
    assert type(y) is Telling and set(log) == {("launch", STREAM)} and set(Tensor.streams) == {-1}

    Tensor.streams.clear()
    y, log = driver.took(lambda: layer(Tensor.of(x), r=Tensor.of(r)))
    assert_close(y.array, expected)
    assert log[-2:] == [("launch", 0), ("wait", 0)] and set(Tensor.streams) == {int(driver.is_cuda)}

    # Adding in place needs no copy. Overwriting the activations does, and so does a tensor that is not aligned.
    for skip, position, copies in (0, 1, 0), (0, 0, 1), (2, 1, 3):
        inputs = Telling.of(x, skip), Telling.of(r, skip)
        driver.log.clear()
        assert layer(*inputs, out=inputs[position]) is inputs[position]
        assert_close(inputs[position].array, expected)
        assert driver.log.count(("copy", STREAM)) == copies
    assert layer(Telling.of(x[:0]), Telling.of(r[:0])).array.shape == (0, 256)

    class Early(Tensor):
        device = (13 if driver.is_cuda else 10, 0)  # in managed memory

        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    assert_close(layer(Early.of(x), Early.of(r)).array, expected)

    elsewhere, read_only = Tensor.of(x), Tensor.of(r)
    elsewhere.device, read_only.array.flags.writeable = (Tensor.device[0], 1), False
    for message, inputs, out in [
        ("must all be in the host's memory, or all on GPU 0", (Tensor.of(x), r), None),
        ("all on GPU 0", (elsewhere, Tensor.of(r)), None),
        ("'x' has dtype f32; expected f16", (Tensor.of(x.astype(np.float32)), Tensor.of(r)), None),
        (r"'r' has shape \[4, 256\]; expected \[M, 256\] with M = 5", (Tensor.of(x), Tensor.of(r[:4])), None),
        ("not contiguous", (Tensor(Tensor.of(np.tile(x, 2)).array[:, :256]), Tensor.of(r)), None),
        ("out is read-only", (Tensor.of(x), Tensor.of(r)), read_only),
        ("out has shape", (Tensor.of(x), Tensor.of(r)), Tensor.of(r[:4])),
    ]:
        with pytest.raises(gemmc.Error, match=message):
            layer(*inputs, out=out)

    driver.is_full = True
    with pytest.raises(gemmc.Error, match=r"OUT_OF_MEMORY|OutOfMemory"):
        layer(x, r)
    driver.is_full = False
    assert_close(layer(x, r), expected)
    if driver.is_cuda:
        with pytest.raises(gemmc.Error, match="Fake GPU, is only sm_86"):
            gemmc.compile(graph, "sm_90")(x, r)
    layer = None
    gc.collect()
    assert not weights & set(driver.memory) and ("unload", 0) in driver.log


LITERAL = """
func.func @f(%x: tensor<?xf32>) -> (tensor<?xf32>, tensor<4xf32>) {
  %literal = arith.constant dense<[1.0, 2.0, 3.0, 4.0]> : tensor<4xf32>
  return %x, %literal : tensor<?xf32>, tensor<4xf32>
}
"""


def capture_and_drop(driver, target, graph, *inputs):
    """A graph of one call, and that call's results. Nothing else refers to the layer or to the numbers."""
    Telling = tensor_types(driver)[1]
    driver.learn(graph, target)
    layer = gemmc.compile(graph, target)
    tensors = [Telling.of(each, skip=each.itemsize) if isinstance(each, np.ndarray) else each for each in inputs]
    with driver.capture() as captured:
        results = layer(*tensors)
    layer._executable._lister.launch_list.cache_clear()  # as calls of many other sizes would
    del layer
    gc.collect()
    return captured, results


def replay(graph):
    litter = [np.full(size, 7, np.uint8) for size in range(1, 64) for _ in range(20)]  # over whatever was freed
    for node in graph.nodes:
        node()
    assert litter


def graphs(driver, target):
    rng, graph = np.random.default_rng(0), gemmc.Graph()
    x, w = random(rng, (2, 64), "f16"), random(rng, (16, 64), "f16")
    scale, shift = graph.input("scale", ()), graph.input("shift", (), "f16")
    code = ops.cast(graph.input("code", (), "s8"), "f32")
    graph.output(ops.linear(graph.input("x", (2, 64), "f16"), w) * scale + shift + code)
    inputs = -2.5, DTYPES["f16"](0.75), np.int8(-3), x

    before = set(driver.memory)
    captured, y = capture_and_drop(driver, target, graph, *inputs)
    replay(captured)
    assert_close(y.array, gemmc.reference(graph, *inputs), 2e-3)
    driver.destroy(captured)
    while any(driver.modules) or len(driver.memory) > len(before) + 2:  # which leaves x and y
        time.sleep(0.01)

    captured, (_, literal) = capture_and_drop(driver, target, LITERAL, np.ones(3, np.float32))
    replay(captured)
    assert literal.array.tolist() == [1, 2, 3, 4]

    if not driver.is_cuda:
        driver.version = 60_200_000
        captured, y = capture_and_drop(driver, target, graph, *inputs)
        assert not captured.user_objects
        replay(captured)
        assert_close(y.array, gemmc.reference(graph, *inputs), 2e-3)
        if not os.fork():
            os._exit("start workers by spawn" not in gemmc.compile(graph, target).explain())
        assert os.wait()[1] == 0


def bursts(driver, target):
    timing._ROTATING_BYTES, workload = (
        1 << 14,
        Workload(1, (1, 64, 64), (1, 64, 64), "f16", "f16", False, "rc", (8, 8, 8)),
    )
    driver.learn(timing.GpuBench(GpuProblem(workload), GpuOptions.checked(target, None, True)).graph, target)
    bench, sample = timing.GpuBench(GpuProblem(workload), GpuOptions.checked(target, None, False)), Sample(1, True)
    assert bench.seconds(bench.default, sample) > 0
    assert driver.took(lambda: bench.seconds(bench.default, sample))[1] == [("replay", STREAM), ("wait", STREAM)]
    bench = None
    while gc.collect() or driver.memory:
        time.sleep(0.01)


def shared_memory(driver, target):
    def become(capability):
        driver.capability = capability
        cuda._device.cache_clear()

    def kib_of(layer):
        assert "Fake GPU" in layer.explain()
        return max(frame.shared_bytes for frame in layer._program.frames) >> 10

    for capability, kib in SHARED.items():
        become(capability)
        for name, most in ("sm_80", 99), ("sm_90", 227):
            limit = GpuOptions.checked(name, None, False).gpu.shared_bytes >> 10
            assert limit == (min(kib, most) if capability >= int(name[3:]) else most)

    graph = gemmc.Graph()
    graph.output(graph.input("a", (4096, 4096), "f16") @ graph.input("b", (4096, 4096), "f16"))
    become(90)
    default = gemmc.compile(graph, target)
    [name] = (word for word in default.explain().split() if word.startswith("f16_rr"))
    given = gemmc.compile(graph, target, instance=name)
    [site] = GpuSpace(default._options).sites(graph)
    tuned = Schedule(classes=((1, Choice(instance=name)),))
    assert kib_of(default) > 99 and GpuSpace(default._options).is_legal(site.problem, tuned)

    become(120)
    small = gemmc.compile(graph, target)
    assert all(kib_of(each) <= 99 for each in (small, *pickle.loads(pickle.dumps([default, given]))))
    assert ".target sm_90a" in default.asm() and ".target sm_90\n" in small.asm()
    with pytest.raises(gemmc.Error, match="warp fit: sm_90 has the warp tiles 16x16x16 and 8x16x32"):
        gemmc.compile(graph, target, instance=name)
    with pytest.raises(gemmc.Error, match=r"shared memory: it needs \d+ KiB, and a block has 99"):
        gemmc.compile(graph, target, instance="f16_rr_128x256x64_2x4x1_16x16x16_nopad_v8x8x8_mem3_shuffle_split1")
    space = GpuSpace(small._options)
    assert not space.is_legal(site.problem, tuned)
    candidates = space.candidates(site.problem).for_class(Schedule(), site.problem.classes[0])
    assert max(Instance.named(c.instance).shared_bytes(small._options.gpu) for k in candidates for c in k) <= 99 << 10
    assert command(["instances", "4096x4096x4096", "--target", target]) == 0


SCENARIOS = {each.__name__: each for each in (calls, graphs, bursts, shared_memory)}


def main(library, target, scenario):
    driver = Driver(library, target.startswith("sm_"))
    try:
        SCENARIOS[scenario](driver, target)
    finally:
        assert not driver.faults, driver.faults[0]
    assert driver.contexts == driver.capture_mode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
