"""Brings a model to one form with the `onnx` package: checked, in a recent opset, and with its functions expanded.

The package copies a model for each step, so it sees one whose weights have become inputs.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import inliner, version_converter
from onnx.external_data_helper import uses_external_data
from onnx.version_converter import ConvertError

from ...arrays.conversion import Array
from ...files.contents import refusing
from ...files.onnx import entry_of
from ...passes.core.errors import Error
from .table import MICROSOFT, OPS, name_of

_OLDEST_OPSET, _OPSET = 7, 21
_MOST_KEPT = 64  # elements of an initializer that stays, for the package's inference of shapes
_DEEPEST = 8  # functions within functions
# ONNX Runtime's optimizer writes these in ONNX's own domain, at any opset.
_STRAYS = {"LayerNormalization": 17, "SimplifiedLayerNormalization": math.inf}
_FAILURES = onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, DecodeError, ConvertError


class Model:
    """A model in that form. Its weights are among its graph's inputs."""

    def __init__(self, given: Any, path: Path | None) -> None:
        """Takes a `ModelProto`, or the bytes that were read from `path`."""
        if not (path or isinstance(given, onnx.ModelProto)):
            raise Error(f"from_onnx takes the path of an .onnx file or an onnx.ModelProto, not {type(given).__name__}")
        self.path, self.weights, self.has_other_files = path, dict[str, Array](), False
        with refusing(f"{path or 'the model'} is not a valid ONNX model", *_FAILURES):
            model = onnx.load_model_from_string(given, "protobuf") if path else given
            if not model.HasField("graph") or not model.opset_import:
                raise Error("it lacks a graph or an opset")
            for tensor in (*model.graph.initializer, *model.graph.sparse_initializer):
                if (name := getattr(tensor, "values", tensor).name) in self.weights:
                    raise Error(f"two initializers are named {name!r:.200}")
                self.weights[name] = self.array_of(tensor)
            self.graph = _normalized(_with_inputs_for(self.weights, model)).graph

    def array_of(self, tensor: Any) -> Array:
        is_sparse = isinstance(tensor, onnx.SparseTensorProto)
        is_external = any(map(uses_external_data, (tensor.values, tensor.indices) if is_sparse else [tensor]))
        if is_external and self.path is None:
            raise Error("its weights are in another file; give from_onnx the model's path")
        self.has_other_files |= is_external
        is_plain = not is_sparse and not is_external
        return onnx.numpy_helper.to_array(tensor) if is_plain else entry_of(tensor, self.path or Path()).read()


def nodes_in(graph: Any) -> Iterator[Any]:
    """Yields the nodes of a graph, and of the graphs in it."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for inner in (*[attribute.g] * attribute.HasField("g"), *attribute.graphs):
                yield from nodes_in(inner)


def _with_inputs_for(weights: dict[str, Array], model: Any) -> Any:
    whole = model.graph
    graph = onnx.GraphProto(name=whole.name or "model", node=whole.node, output=whole.output)
    graph.input.extend(each for each in whole.input if each.name not in weights)
    for name, array in weights.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        if array.size <= _MOST_KEPT and array.dtype.kind == "i":
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    for output in (each.type.tensor_type for each in graph.output if each.type.HasField("tensor_type")):
        output.shape.SetInParent()  # which the checker asks for, and runtimes do not
    versions = {"ir_version": max(model.ir_version, 4), "opset_import": model.opset_import}
    return onnx.ModelProto(graph=graph, functions=model.functions, **versions)


def _normalized(model: Any) -> Any:
    opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    if (opset := opsets.get("ai.onnx", _OPSET)) < _OLDEST_OPSET:
        raise Error(f"it has opset {opset}, and gemmc reads {_OLDEST_OPSET} and later; export it again")
    if opset > onnx.defs.onnx_opset_version():
        raise Error(f"it has opset {opset}, which is later than the onnx package knows; upgrade that")
    for node in (node for node in nodes_in(model.graph) if opset < _STRAYS.get(name_of(node), 0)):
        node.domain = MICROSOFT
    if MICROSOFT not in opsets:
        model.opset_import.add(domain=MICROSOFT, version=1)
    onnx.checker.check_model(model)
    for output in (each.type.tensor_type for each in model.graph.output if each.type.HasField("tensor_type")):
        output.ClearField("shape")
    model = inliner.inline_local_functions(model, convert_version=True) if model.functions else model
    model = version_converter.convert_version(model, _OPSET) if opset < _OPSET else model
    for _ in range(_DEEPEST):
        missing = {node.op_type for node in nodes_in(model.graph) if not node.domain and node.op_type not in OPS}
        if not (functions := [("", name) for name in sorted(missing) if _is_function(name, max(opset, _OPSET))]):
            break
        typed = onnx.shape_inference.infer_shapes(model)
        model = inliner.inline_selected_functions(typed, functions, inline_schema_functions=True)
    return model


def _is_function(name: str, opset: int) -> bool:
    schema = onnx.defs.get_schema(name, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)
