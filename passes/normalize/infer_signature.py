"""Names the dynamic sizes, so that a call can check its inputs and allocate its outputs.

func.func @f(%x: tensor<?x8xf32>, %w: tensor<8x?xf32>, %c: tensor<?x4xf32>) -> tensor<?x4xf32>

func.func @layer(%x {gemmc.shape = ["d0", 8]}, %w {gemmc.shape = [8, 4]}, %c {gemmc.shape = ["d0", 4]})
    -> (tensor<?x4xf32> {gemmc.shape = ["d0", 4]})

If an image must be large enough for a kernel, the first input says so: `gemmc.floors = {d1 = 3}`.
"""

from ..conv.convolution import Convolution, convolutions
from ..core.errors import Error
from ..core.signature import LAYER
from ..ir.annotations import Notes, argument_notes, result_notes, retype, shape_note
from ..ir.base import Pass
from ..ir.mlir import DYNAMIC, functions, ir, refuse, terminator
from ..ir.shapes import Shapes
from ..machine.formats import format_of_type


class InferSignature(Pass):
    """Name the function @layer, and note the symbolic shape of each argument and result."""

    def run(self, module: ir.Module) -> None:
        if len(functions(module)) != 1:
            raise Error("the module must hold exactly one 'func.func' with a body")
        [function] = functions(module)
        shapes = Shapes(function)
        for op in convolutions(function):
            Convolution(op, shapes)  # which learns the sizes that its geometry implies
        try:
            floors = shapes.facts.floors
        except Error as error:
            raise refuse(function, f"cannot be compiled: {error}") from None

        def described(value: ir.Value, given: Notes) -> Notes:
            if not isinstance(value.type, ir.RankedTensorType):
                raise refuse(function, f"has {value.type} in its signature; expected ranked tensors")
            is_unsigned = given.get("dtype") == "u8"
            if "dtype" in given and given["dtype"] != str(format_of_type(value.type.element_type, is_unsigned)):
                raise refuse(function, f"has a gemmc.dtype that does not fit {value.type}; only i8 needs one, for 'u8'")
            shape = shape_note(shapes.of(value)) if DYNAMIC in value.type.shape else {}
            return shape | ({"dtype": "u8"} if is_unsigned else {})

        arguments, taken = [], {"out"}
        for position, (argument, given) in enumerate(zip(function.arguments, argument_notes(function), strict=True)):
            if given.get("role") == "constant" and DYNAMIC not in argument.type.shape:
                arguments.append({"role": "constant", **described(argument, given)})
                continue
            name = given.get("name", f"arg{position}")
            if not isinstance(name, str) or name in taken:
                raise refuse(function, f"needs a gemmc.name on argument {position} that is unique and is not 'out'")
            taken.add(name)
            arguments.append({"name": name, **described(argument, given)})
        if floors:
            next(each for each in arguments if "name" in each)["floors"] = {str(k): v for k, v in floors.items()}
        results = list(map(described, terminator(function).operands, result_notes(function)))

        # The user's symbol and attributes must not reach the linker.
        for name in [name for name in function.attributes if name != "function_type"]:
            del function.attributes[name]
        function.attributes["sym_name"] = ir.StringAttr.get(LAYER)
        retype(function, arguments, results)
