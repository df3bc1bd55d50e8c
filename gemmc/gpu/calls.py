"""One call of a layer: on the host's arrays, which are copied in and out, or on the device's own tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..dtypes import numpy_dtype
from ..passes.gpu.support.instances import VECTOR_BYTES
from ..passes.support.errors import Error
from ..passes.support.signature import Argument, Signature
from ..passes.support.sizes import spell
from ..runtime.arguments import (
    Sizes,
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
from .plans import Address

Run = Callable[[Queue, list[Any], list[Any], Sizes], None]  # on the buffers of the inputs and the outputs


def call(device: Device, signature: Signature, run: Run, given: Sequence[Any], out: Any) -> Any:
    inputs, outputs = signature.with_role("input"), signature.with_role("output")
    given = in_order([each.name for each in inputs], given, {})
    places = set(map(dlpack.device_of, [*given, *([] if out is None else listed_outputs(outputs, out).values())]))
    if places <= {(dlpack.DL_CPU, 0)}:
        results = _on_host(device, signature, run, given, out)
    elif device.dlpack is None:
        raise Error(f"a layer on {device.name} takes only arrays in the host's memory; copy the tensors there")
    elif places == {device.dlpack}:
        results = _on_device(device, signature, run, given, out)
    else:
        raise Error(
            f"the inputs and out must all be in the host's memory, or all on GPU {device.dlpack[1]} ({device.name}), "
            "where the layer's weights are"
        )
    return out if out is not None else results[0] if len(results) == 1 else tuple(results)


def _on_host(device: Device, signature: Signature, run: Run, given: Sequence[Any], out: Any) -> list[Any]:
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


def _on_device(device: Device, signature: Signature, run: Run, given: Sequence[Any], out: Any) -> list[Any]:
    inputs, outputs, place = signature.with_role("input"), signature.with_role("output"), device.dlpack
    assert place is not None
    named = {} if out is None else listed_outputs(outputs, out)
    stream = dlpack.current_stream(example := [*given, *named.values()][0], place)

    def borrow(value: Any, what: str, argument: Argument) -> DeviceTensor:
        tensor = dlpack.borrow(value, what, place, stream or 0)
        if tensor.dtype != argument.dtype:
            raise Error(f"{what} has dtype {tensor.dtype}; expected {argument.dtype}, so convert it")
        if len(tensor.shape) != len(argument.shape):
            raise Error(f"{what} has shape {spell(tensor.shape)}; expected {spell(argument.shape)}")
        return tensor

    sources = [borrow(value, f"the input {each.name!r}", each) for value, each in zip(given, inputs, strict=True)]
    sizes = bind_sizes(inputs, [tensor.shape for tensor in sources])
    check_output_sizes(outputs, sizes)
    named = named or {
        f"result {number}": dlpack.empty_like(example, concrete_shape(each.shape, sizes), each.dtype)
        for number, each in enumerate(outputs)
    }
    results = [borrow(value, what, each) for (what, value), each in zip(named.items(), outputs, strict=True)]
    for what, tensor, argument in zip(named, results, outputs, strict=True):
        check_shape_of(tensor.shape, argument, sizes, what)
        if not tensor.is_writable:
            raise Error(f"{what} is read-only; pass a writable tensor as out=")
    if any(one.overlaps(other) for one, other in itertools.combinations(results, 2)):
        raise Error("the tensors in out overlap each other; give each output memory of its own")

    def is_usable(tensor: DeviceTensor, argument: Argument) -> bool:
        """Any other is copied. Kernels count on aligned vectors, and on inputs that stay as they are."""
        others = zip(sources, inputs, strict=True) if argument.role == "output" else ()
        overwritten = [(source, each) for source, each in others if source.overlaps(tensor)]
        is_safe = all(each.name in argument.in_place and source[:3] == tensor[:3] for source, each in overwritten)
        return is_safe and not tensor.address % VECTOR_BYTES

    with device.queue(stream or 0) as queue:
        buffers, copies_back = [], []
        for tensor, argument in zip([*sources, *results], [*inputs, *outputs], strict=True):
            own = Address(Handle(tensor.address), 0)
            if is_usable(tensor, argument) or not tensor.nbytes:
                buffers.append(own.buffer)
                continue
            buffers.append(queue.allocate(tensor.nbytes))
            if argument.role == "input":
                queue.copy(Address(buffers[-1], 0), own, tensor.nbytes)
            else:
                copies_back.append((own, Address(buffers[-1], 0), tensor.nbytes))
        run(queue, buffers[: len(inputs)], buffers[len(inputs) :], sizes)
        for copy in copies_back:
            queue.copy(*copy)
        if any(dlpack.current_stream(value, place) != (stream or 0) for value in (*given, *named.values())):
            queue.finish()  # since nothing else would make that library's later work wait
    return list(named.values())
