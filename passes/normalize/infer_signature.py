"""Names the dynamic sizes, so that a call can check its inputs and allocate its outputs.

func.func @f(%x: tensor<?x8xf32>, %w: tensor<8x?xf32>, %c: tensor<?x4xf32>) -> tensor<?x4xf32>

func.func @layer(%x {gemmc.shape = ["d0", 8]}, %w {gemmc.shape = [8, 4]}, %c {gemmc.shape = ["d0", 4]})
    -> (tensor<?x4xf32> {gemmc.shape = ["d0", 4]})

If an image must be large enough for a kernel, the first input says so: `gemmc.floors = [["d1", 3, "a convolution"]]`.
"""

from ..conv.convolution import is_convolution, why_no_convolution
from ..core.errors import Error
from ..core.signature import LAYER, SIZE
from ..ir.annotations import (
    BYTE_DTYPES,
    Notes,
    argument_notes,
    dtype_of,
    floors_in,
    note_floors,
    result_notes,
    retype,
    shape_note,
)
from ..ir.base import Pass
from ..ir.mlir import DYNAMIC, functions, ir, refuse, refusing, terminator
from ..ir.ordering import operations_of
from ..ir.shapes import Shapes
from ..ir.structured import has_computed_indices


class InferSignature(Pass):
    """Name the function @layer, and note the symbolic shape of each argument and result."""

    def run(self, module: ir.Module) -> None:
        if len(functions(module)) != 1:
            raise Error("the module must hold exactly one 'func.func' with a body")
        [function] = functions(module)
        shapes = Shapes(function)
        for op in filter(has_computed_indices, operations_of(function)):
            if not is_convolution(op) or why_no_convolution(op, shapes):
                with refusing(op):
                    shapes.require_inside(op)
        with refusing(function):
            for floor in (floor for notes in argument_notes(function) for floor in floors_in(notes)):
                shapes.facts.require(*floor)
            floors = shapes.facts.floors

        def described(value: ir.Value, given: Notes, is_result: bool = False) -> Notes:
            if not isinstance(value.type, ir.RankedTensorType):
                raise refuse(function, f"has {value.type} in its signature; expected ranked tensors")
            element = value.type.element_type
            dtype = "bool" if str(element) == "i1" else dtype_of(element, given.get("dtype"))
            if given.get("dtype", dtype) != dtype or (dtype == SIZE and (value.type.shape != [DYNAMIC] or is_result)):
                raise refuse(function, f"has a gemmc.dtype that does not fit {value.type}; only i8 needs one, for 'u8'")
            shape = shape_note(shapes.of(value)) if DYNAMIC in value.type.shape else {}
            return shape | ({"dtype": dtype} if dtype in BYTE_DTYPES else {})

        arguments, taken = [], {"out"}
        for position, (argument, given) in enumerate(zip(function.arguments, argument_notes(function), strict=True)):
            if given.get("role") == "constant" and DYNAMIC not in argument.type.shape:
                codes = {"codes": given["codes"]} if "codes" in given else {}
                arguments.append({"role": "constant", **codes, **described(argument, given)})
                continue
            name = given.get("name", f"arg{position}")
            if not isinstance(name, str) or name in taken:
                raise refuse(function, f"needs a gemmc.name on argument {position} that is unique and is not 'out'")
            taken.add(name)
            arguments.append({"name": name, **described(argument, given)})
        note_floors(arguments, floors)
        inputs = {
            notes["name"]: value for notes, value in zip(arguments, function.arguments, strict=True) if "name" in notes
        }
        results = []
        for value, given in zip(terminator(function).operands, result_notes(function), strict=True):
            results.append(described(value, given, is_result=True))
            if "updates" in given:
                old = inputs.pop(given["updates"], None) if isinstance(given["updates"], str) else None
                if old is None or (old.type, shapes.of(old)) != (value.type, shapes.of(value)):
                    raise refuse(function, "has a gemmc.updates that names no input of its type, or names one twice")
                results[-1]["updates"] = given["updates"]
        if all("updates" in notes for notes in results):
            raise refuse(function, "must return a tensor that updates no input")
        # The user's symbol and attributes must not reach the linker.
        for name in [name for name in function.attributes if name != "function_type"]:
            del function.attributes[name]
        function.attributes["sym_name"] = ir.StringAttr.get(LAYER)
        retype(function, arguments, results)
