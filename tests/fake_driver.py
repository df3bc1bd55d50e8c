"""A driver for a GPU that is not there, behind the real C interfaces. Its kernels run in the emulator.

It checks what a real one would: a current device, the sizes of a launch, and that addresses are its own.
`python fake_driver.py LIBRARY TARGET` loads it, in a process of its own, and makes every kind of call.
"""

import ctypes
import gc
import pickle
import sys
import traceback

import numpy as np
import pytest
from helpers import assert_close, random

import gemmc
from gemmc import ops

_SAME = {
    "ModuleLaunchKernel": "LaunchKernel",
    "Malloc": "MemAlloc",
    "Free": "MemFree",
    "MallocAsync": "MemAllocAsync",
    "FreeAsync": "MemFreeAsync",
}
STREAM = 0x7700


def put(address, value, type=ctypes.c_int64):
    type.from_address(address).value = value


def low(word):
    return word & 0xFFFFFFFF


class Driver:
    def __init__(self, path, is_cuda):
        self.is_cuda, self.memory, self.log, self.faults, self.capture_mode = is_cuda, {}, [], [], 0
        self.contexts, self.functions, self.limits, self.kernels, self.is_full = 0, [None], {}, {}, False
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
        put(result, {75: 8, 76: 6}[low(attribute)], ctypes.c_int)

    def DevicePrimaryCtxRetain(self, result):
        put(result, 1)

    def CtxGetCurrent(self, result):
        put(result, min(self.contexts, 1))

    def CtxPushCurrent(self):
        self.contexts += 1

    def CtxPopCurrent(self):
        self.contexts -= 1

    def StreamSynchronize(self, stream):
        self.log.append(("wait", stream))

    def ModuleLoadData(self, result, image):
        assert b".target sm_80" in ctypes.string_at(image) if self.is_cuda else ctypes.string_at(image, 4) == b"\x7fELF"
        put(result, 1)

    def ModuleUnload(self):
        self.log.append(("unload", 0))

    def ModuleGetFunction(self, result, module, name):
        self.functions.append(self.kernels[ctypes.string_at(name).decode()])
        put(result, len(self.functions) - 1)

    def FuncSetAttribute(self, function, attribute, value):
        assert low(attribute) == 8  # the most dynamic shared memory
        self.limits[function] = low(value)

    def LaunchKernel(self, function, x, y, z, threads, height, depth, shared, stream, parameters, extra):
        kernel = self.functions[function]
        assert [*map(low, (y, z, threads, height, depth)), extra] == [1, 1, kernel.frame.threads, 1, 1, 0]
        assert low(shared) == kernel.frame.shared_bytes * self.is_cuda == self.limits.get(function, 0)
        pointers = ctypes.cast(parameters, ctypes.POINTER(ctypes.POINTER(ctypes.c_int64)))
        values = (pointers[at][0] for at in range(1000))
        words = [next(values) + next(values) if is_address else next(values) for is_address in kernel.frame.addresses]
        assert all(word % 16 == 0 for word, is_one in zip(words, kernel.frame.addresses, strict=True) if is_one)
        kernel.launch(low(x), [self.rest_of(w) if a else w for w, a in zip(words, kernel.frame.addresses, strict=True)])
        self.log.append(("launch", stream))

    def MemAlloc(self, result, size):
        if self.is_full:
            return 2
        return put(result, self.allocate(size).ctypes.data)

    MemAllocAsync = MemAlloc

    def MemFree(self, address):
        assert self.capture_mode == 2  # any other would end a capture that is under way
        del self.memory[address]

    def MemFreeAsync(self, address):
        del self.memory[address]

    def MemcpyHtoDAsync(self, destination, source, size, stream):
        self.rest_of(destination)[:size] = np.frombuffer(ctypes.string_at(source, size), np.uint8)
        self.log.append(("upload", stream))

    def MemcpyDtoHAsync(self, destination, source, size, stream):
        ctypes.memmove(destination, self.rest_of(source)[:size].tobytes(), size)
        self.log.append(("download", stream))

    def MemcpyDtoDAsync(self, destination, source, size, stream):
        self.rest_of(destination)[:size] = self.rest_of(source)[:size]
        self.log.append(("copy", stream))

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


def main(library, target):
    driver, rng, graph = Driver(library, target == "sm_80"), np.random.default_rng(0), gemmc.Graph()
    x, residual = graph.input("x", ("M", 256), "f16"), graph.input("r", ("M", 256), "f16")
    graph.output(ops.linear(x, gemmc.quantize_weight(random(rng, (256, 256), scale=0.06), 4, 32)) + residual)
    scaling = gemmc.Graph()
    scaling.output(scaling.input("s", ()) * scaling.input("x", (4,)))
    try:
        driver.learn(scaling, target)
        y = gemmc.compile(scaling, target)(2.0, tensor_types(driver)[1].of(np.ones(4, np.float32)))
        assert y.array.tolist() == [2] * 4
        driver.learn(graph, target)
        exercise(driver, graph, target, random(rng, (5, 256), "f16"), random(rng, (5, 256), "f16"))
    finally:
        assert not driver.faults, driver.faults[0]
    assert driver.contexts == driver.capture_mode == 0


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


if __name__ == "__main__":
    main(*sys.argv[1:])
