"""Names the dynamic sizes, so that a call can check its inputs and allocate its outputs.

func.func @f(%x: tensor<?x8xf32>, %w: tensor<8x?xf32>, %c: tensor<?x4xf32>) -> tensor<?x4xf32>

func.func @layer(%x {gemmc.shape = ["d0", 8]}, %w {gemmc.shape = [8, 4]}, %c {gemmc.shape = ["d0", 4]})
    -> (tensor<?x4xf32> {gemmc.shape = ["d0", 4]})
"""

from dataclasses import dataclass

from .support.annotations import Notes, argument_notes, retype, shape_note
from .support.base import Pass
from .support.errors import Error
from .support.mlir import DYNAMIC, functions, ir, refuse, terminator
from .support.shapes import Shapes
from .support.signature import LAYER


@dataclass(frozen=True)
class InferSignature(Pass):
    """Name the function @layer, and note the symbolic shape of each argument and result."""

    def run(self, module: ir.Module) -> None:
        if len(functions(module)) != 1:
            raise Error("the module must hold exactly one 'func.func' with a body")
        [function] = functions(module)
        shapes = Shapes(function)

        def shape_of(value: ir.Value) -> Notes:
            if not isinstance(value.type, ir.RankedTensorType):
                raise refuse(function, f"has {value.type} in its signature; expected ranked tensors")
            return shape_note(shapes.of(value)) if DYNAMIC in value.type.shape else {}

        arguments = []
        for position, (argument, given) in enumerate(zip(function.arguments, argument_notes(function), strict=True)):
            if given.get("role") == "constant" and DYNAMIC not in argument.type.shape:
                arguments.append({"role": "constant"})
                continue
            name = given.get("name", f"arg{position}")
            if not isinstance(name, str) or name == "out" or any(name == other.get("name") for other in arguments):
                raise refuse(function, f"needs a gemmc.name on argument {position} that is unique and is not 'out'")
            arguments.append({"name": name, **shape_of(argument)})
        results = [shape_of(value) for value in terminator(function).operands]

        # The user's symbol and attributes must not reach the linker.
        for name in [name for name in function.attributes if name != "function_type"]:
            del function.attributes[name]
        function.attributes["sym_name"] = ir.StringAttr.get(LAYER)
        retype(function, arguments, results)
