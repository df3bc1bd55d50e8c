"""Writes linalg on tensors as text, as other tools would."""

import re

import ml_dtypes
import numpy as np

ELEMENTS = {
    "float32": "f32",
    "float64": "f64",
    "float16": "f16",
    "bool": "i1",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}
ELEMENTS[np.dtype(ml_dtypes.bfloat16).name] = "bf16"


def tensor(shape, element="f32"):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


class Function:
    """Each method adds ops, and returns the name of their result."""

    def __init__(self):
        self.lines, self.arguments, self.types = [], [], {}

    def define(self, text, type):
        self.types[name := f"%v{len(self.types)}"] = type
        self.lines.append(f"{name} = {text}")
        return name

    def argument(self, array, dynamic=(), element=None):
        shape = ["?" if axis in dynamic else size for axis, size in enumerate(array.shape)]
        self.types[name := f"%v{len(self.types)}"] = tensor(shape, element or ELEMENTS[array.dtype.name])
        self.arguments.append(name)
        return name

    def literal(self, array):
        type = tensor(array.shape, ELEMENTS[array.dtype.name])
        return self.define(f'arith.constant dense<"0x{array.tobytes().hex()}"> : {type}', type)

    def scalar(self, value, type):
        return self.define(f"arith.constant {value} : {type}", type)

    def dim(self, value, axis):
        return self.define(f"tensor.dim {value}, {self.scalar(axis, 'index')} : {self.types[value]}", "index")

    def empty(self, shape, element="f32"):
        type = tensor(["?" if isinstance(size, str) else size for size in shape], element)
        return self.define(f"tensor.empty({', '.join(size for size in shape if isinstance(size, str))}) : {type}", type)

    def zeros(self, shape, element="f32"):
        return self.named(
            "fill", [self.scalar("0" if element[0] == "i" else "0.0", element)], self.empty(shape, element)
        )

    def named(self, op, inputs, start, attributes="", body=""):
        operands = f"ins({', '.join(inputs)} : {', '.join(map(self.types.get, inputs))})" if inputs else ""
        type = self.types[start]
        return self.define(f"linalg.{op} {attributes} {operands} outs({start} : {type}) {body} -> {type}", type)

    def generic(self, spec, inputs, start, body):
        """`spec` is as `m k, k n -> m n`. The body reads %a, %b and so on, and %out, and defines %new."""
        operands = [each.split() for each in re.split(",|->", spec)]
        loops = list(dict.fromkeys(re.findall("[a-z]", " ".join(operands[-1]) + spec.replace("//", " "))))
        indices = (", ".join(each).replace("//", " floordiv ") for each in operands)
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({each})>" for each in indices)
        kinds = ", ".join('"parallel"' if loop in "".join(operands[-1]) else '"reduction"' for loop in loops)
        elements = [
            re.search(r"([a-z]\w*?)>?$", self.types[each].replace("x", " ").replace("inde ", "index"))[1]
            for each in (*inputs, start)
        ]
        scalars = ", ".join(
            f"%{name}: {each}" for name, each in zip([*"abcdef"[: len(inputs)], "out"], elements, strict=True)
        )
        region = f"{{\n^bb0({scalars}):\n{body}\nlinalg.yield %new : {elements[-1]}\n}}"
        return self.named("generic", inputs, start, f"{{indexing_maps = [{maps}], iterator_types = [{kinds}]}}", region)

    def returning(self, *results):
        signature = ", ".join(f"{name}: {self.types[name]}" for name in self.arguments)
        types, body = ", ".join(map(self.types.get, results)), "\n".join(self.lines)
        return f"func.func @f({signature}) -> ({types}) {{\n{body}\nreturn {', '.join(results)} : {types}\n}}"
