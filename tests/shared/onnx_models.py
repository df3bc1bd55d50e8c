"""Writes small ONNX models, and runs them in ONNX Runtime, which is the tests' reference."""

import numpy as np
from helpers import optional

import gemmc

onnx, onnxruntime = optional("onnx"), optional("onnxruntime")


def node(op, inputs, outputs="y", **attributes):
    """Names are parted by spaces, and `_` is an input that is left out. `ms.` starts an op of ONNX Runtime's."""
    inputs, outputs = (["" if name == "_" else name for name in each.split()] for each in (inputs, outputs))
    domain = "com.microsoft" if op.startswith("ms.") else ""
    return onnx.helper.make_node(op.removeprefix("ms."), inputs, outputs, outputs[0], domain=domain, **attributes)


def model_of(nodes, inputs, weights=(), outputs="y", opset=21):
    """An input is a sample array, or one with the shape to declare for it."""
    declared = []
    for name, each in inputs.items():
        array, shape = each if isinstance(each, tuple) else (each, each.shape)
        declared.append(
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), shape)
        )
    stored = [
        each if isinstance(each, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(each), name)
        for name, each in dict(weights).items()
    ]
    results = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs.split()]
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    graph = onnx.helper.make_graph(nodes, "test", declared, results, stored)
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def feed_of(inputs):
    return {name: each[0] if isinstance(each, tuple) else each for name, each in inputs.items()}


def by_onnxruntime(model, feed):
    """Its optimizer is off, since that trades accuracy for speed."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feed)


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def assert_matches(run, model, feed, tolerance=1e-5):
    for ours, theirs in zip(as_list(run(**feed)), by_onnxruntime(model, feed), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def by_reference(graph):
    return lambda **feed: gemmc.reference(graph, **feed)
