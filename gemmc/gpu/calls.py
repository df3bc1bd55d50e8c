"""One call of a layer: on the host's arrays, which are copied in and out, or on the device's own tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..arrays.dtypes import numpy_dtype
from ..passes.core.errors import Error
from ..passes.core.signature import Argument, Signature
from ..passes.core.sizes import spell
from ..passes.gpu.machine.instances import VECTOR_BYTES
from ..runtime.arguments import (
    SizeValues,
    bind_inputs,
    bind_outputs,
    bind_sizes,
    check_output_sizes,
    check_shape_of,
    concrete_shape,
    in_order,
    listed_outputs,
)
from . import dlpack
from .devices import Device, Queue
from .dlpack import DeviceTensor
from .drivers import Handle
from .launch_lists import Address

RunOnBuffers = Callable[[Queue, list[Any], list[Any], SizeValues], None]  # on the buffers of the inputs and the outputs


def call(device: Device, signature: Signature, run: RunOnBuffers, given: Sequence[Any], out: Any) -> Any:
    inputs, outputs = signature.with_role("input"), signature.with_role("output")
    given = in_order([each.name for each in inputs], given, {})
    named = {} if out is None else listed_outputs(outputs, out)
    tensors = [
        *(value for value, each in zip(given, inputs, strict=True) if not _is_number(value, each)),
        *named.values(),
    ]
    places = set(map(dlpack.device_of, tensors))
    if places <= {(dlpack.DL_CPU, 0)}:
        results = _on_host(device, signature, run, given, out)
    elif device.dlpack is None:
        raise Error(f"a layer on {device.name} takes only arrays in the host's memory; copy the tensors there")
    elif places == {device.dlpack}:
        results = _on_device(device, signature, run, given, named, tensors)
    else:
        raise Error(
            f"the inputs and out must all be in the host's memory, or all on GPU {device.dlpack[1]} ({device.name}), "
            "where the layer's weights are"
        )
    return out if out is not None else results[0] if len(results) == 1 else tuple(results)


def _on_host(device: Device, signature: Signature, run: RunOnBuffers, given: Sequence[Any], out: Any) -> list[Any]:
    inputs, outputs = signature.with_role("input"), signature.with_role("output")
    arrays, sizes = bind_inputs(inputs, given, {})
    check_output_sizes(outputs, sizes)
    destinations = [] if out is None else bind_outputs(outputs, out, sizes)
    results = [np.empty(concrete_shape(each.shape, sizes), numpy_dtype(each.dtype)) for each in outputs]
    plain = [np.asarray(array, numpy_dtype(each.dtype), "C") for array, each in zip(arrays, inputs, strict=True)]
    with device.queue() as queue:
        buffers = [queue.allocate(result.nbytes) for result in results]
        run(queue, list(map(queue.upload, plain)), buffers, sizes)
        for result, buffer in zip(results, buffers, strict=True):
            queue.download(result, buffer)
    for destination, result in zip(destinations, results, strict=False):
        destination[...] = result
    return results


def _is_number(value: Any, argument: Argument) -> bool:
    """Whether a scalar input is given as a plain number, which may go with tensors on any device."""
    return argument.shape == () and isinstance(value, int | float | np.generic)


class _DeviceCall:
    def __init__(self, queue: Queue, place: tuple[int, int], stream: int) -> None:
        self.queue, self.place, self.stream = queue, place, stream
        self.sources: list[tuple[DeviceTensor, Argument]] = []
        self.results: list[tuple[DeviceTensor, Argument]] = []

    def borrow(self, value: Any, what: str, argument: Argument) -> DeviceTensor:
        if _is_number(value, argument):
            [array], _ = bind_inputs([argument], [value], {})
            return DeviceTensor((buffer := self.queue.upload_number(array)).value, (), argument.dtype, False, buffer)
        tensor = dlpack.borrow(value, what, self.place, self.stream)
        if tensor.dtype != argument.dtype:
            raise Error(f"{what} has dtype {tensor.dtype}; expected {argument.dtype}, so convert it")
        if len(tensor.shape) != len(argument.shape):
            raise Error(f"{what} has shape {spell(tensor.shape)}; expected {spell(argument.shape)}")
        return tensor

    def bind_inputs(self, inputs: Sequence[Argument], given: Sequence[Any]) -> SizeValues:
        for value, each in zip(given, inputs, strict=True):
            self.sources.append((self.borrow(value, f"the input {each.name!r}", each), each))
        return bind_sizes(inputs, [tensor.shape for tensor, _ in self.sources])

    def bind_outputs(self, outputs: Sequence[Argument], named: dict[str, Any], sizes: SizeValues) -> None:
        for (what, value), each in zip(named.items(), outputs, strict=True):
            check_shape_of((tensor := self.borrow(value, what, each)).shape, each, sizes, what)
            if not tensor.is_writable:
                raise Error(f"{what} is read-only; pass a writable tensor as out=")
            if any(tensor.overlaps(other) for other, _ in self.results):
                raise Error("the tensors in out overlap each other; give each output memory of its own")
            self.results.append((tensor, each))

    def _is_usable(self, tensor: DeviceTensor, argument: Argument) -> bool:
        """Whether kernels can use a tensor as it is: it is aligned, and overwrites no input that they need."""
        overwritten = [pair for pair in self.sources if argument.role == "output" and pair[0].overlaps(tensor)]
        is_safe = all(each.name in argument.in_place and source[:3] == tensor[:3] for source, each in overwritten)
        return not tensor.nbytes or (is_safe and not tensor.address % VECTOR_BYTES)

    def run(self, run: RunOnBuffers, sizes: SizeValues) -> None:
        buffers, copies_back = [], []
        for tensor, argument in (*self.sources, *self.results):
            own = Address(Handle(tensor.address), 0)
            if self._is_usable(tensor, argument):
                buffers.append(own.buffer)
                continue
            buffers.append(self.queue.allocate(tensor.nbytes))
            if argument.role == "input":
                self.queue.copy(Address(buffers[-1], 0), own, tensor.nbytes)
            else:
                copies_back.append((own, Address(buffers[-1], 0), tensor.nbytes))
        run(self.queue, buffers[: len(self.sources)], buffers[len(self.sources) :], sizes)
        for copy in copies_back:
            self.queue.copy(*copy)


def _on_device(
    device: Device,
    signature: Signature,
    run: RunOnBuffers,
    given: Sequence[Any],
    named: dict[str, Any],
    tensors: list[Any],
) -> list[Any]:
    """Runs a call on tensors that are on the GPU. `named` is `out`, and `tensors` are all arguments but numbers."""
    place = device.dlpack
    assert place is not None
    outputs, streams = signature.with_role("output"), [dlpack.current_stream(each, place) for each in tensors]
    # PyTorch lends a tensor only while its device is current, which the queue makes it.
    with device.queue(stream := streams[0] or 0) as queue:
        call = _DeviceCall(queue, place, stream)
        check_output_sizes(outputs, sizes := call.bind_inputs(signature.with_role("input"), given))
        named = named or {
            f"result {number}": dlpack.empty_like(tensors[0], concrete_shape(each.shape, sizes), each.dtype)
            for number, each in enumerate(outputs)
        }
        call.bind_outputs(outputs, named, sizes)
        call.run(run, sizes)
        if set(streams) != {stream}:
            queue.finish()  # since nothing else would make that library's later work wait
    return list(named.values())
