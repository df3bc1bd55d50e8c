"""How the target and the signature are written in the IR.

module attributes {gemmc.target = {name = "avx2", ...}} {
  func.func @layer(%x: tensor<?x8xf32> {gemmc.name = "x", gemmc.shape = ["M", 8]},
                   %w: tensor<4x8xf32> {gemmc.role = "constant"})
      -> (tensor<?x4xi8> {gemmc.shape = ["M", 4], gemmc.dtype = "u8"})
"""

from collections.abc import Sequence
from typing import Any, get_args

from ..core.errors import Error
from ..core.signature import FAULTS, SIZE, Argument, Floor, Role, Signature
from ..core.size_text import parse_size
from ..core.sizes import Shape, Size, names_in
from ..machine import target
from ..machine.choices import TUNED, Schedule
from ..machine.formats import format_of_type
from .attributes import from_attribute, read_attribute, to_attribute
from .mlir import DYNAMIC, func, ir, once, refuse

Notes = dict[str, Any]  # the `gemmc.*` attributes of one argument or result, without the prefix
TENSORS = "gemmc.tensors"  # on a function that takes its tensors in tables: the notes that each had
BYTE_DTYPES = "u8", "bool", SIZE
_PREFIX = "gemmc."


def target_of(module: ir.Module) -> target.Target:
    written = module.operation.attributes.get(target.ATTRIBUTE)
    return once(written, lambda: target.Target.from_fields(from_attribute(written)))


def set_target(module: ir.Module, chosen: target.Target) -> None:
    module.operation.attributes[target.ATTRIBUTE] = to_attribute(chosen.to_fields())


def schedule_of(module: ir.Module, gemm: int | None) -> Schedule:
    tuned = read_attribute(module.operation, TUNED, {})
    if not isinstance(tuned, dict):
        raise Error(f"the attribute {TUNED} must be a dictionary, by the number of each GEMM")
    return Schedule.from_fields(tuned.get(str(gemm), {}))


def _notes(function: ir.OpView, attribute: str, count: int) -> list[Notes]:
    if attribute not in function.attributes:
        return [{} for _ in range(count)]
    entries = ([item for item in entry if item.name.startswith(_PREFIX)] for entry in function.attributes[attribute])
    return [{item.name.removeprefix(_PREFIX): from_attribute(item.attr) for item in entry} for entry in entries]


def argument_notes(function: ir.OpView) -> list[Notes]:
    return _notes(function, "arg_attrs", len(function.type.inputs) if isinstance(function, func.FuncOp) else 0)


def result_notes(function: func.FuncOp) -> list[Notes]:
    return _notes(function, "res_attrs", len(function.type.results))


def retype(
    function: func.FuncOp, arguments: Sequence[Notes], results: Sequence[Notes] = (), types: list[ir.Type] | None = None
) -> None:
    """Makes the function's type agree with its block, or `types`, and with its `return`. It replaces the notes too."""
    ends = (block.operations[len(block.operations) - 1] for block in function.body.blocks)
    returned = next(([value.type for value in end.operands] for end in ends if isinstance(end, func.ReturnOp)), [])
    type = ir.FunctionType.get([value.type for value in function.arguments] if types is None else list(types), returned)
    function.attributes["function_type"] = ir.TypeAttr.get(type)
    for attribute, notes in ("arg_attrs", arguments), ("res_attrs", results):
        if any(notes):
            entries = [{_PREFIX + key: value for key, value in entry.items()} for entry in notes]
            function.attributes[attribute] = to_attribute(entries)
        elif attribute in function.attributes:
            del function.attributes[attribute]


def limit_size(function: func.FuncOp, size: Size, most: int) -> None:
    """Makes every call check that the dynamic `size` is no more than `most`. The first input carries the note."""
    notes = argument_notes(function)
    limits = next(each for each in notes if "name" in each).setdefault("limits", {})
    limits[str(size)] = min(most, limits.get(str(size), most))
    retype(function, notes, result_notes(function))


def floors_in(notes: Notes) -> tuple[Floor, ...]:
    floors = notes.get("floors", ())
    if not isinstance(floors, tuple) or any(
        not isinstance(each, tuple) or list(map(type, each)) != [str, int, str] for each in floors
    ):
        raise Error('gemmc.floors must list a size, its least value and a purpose, such as [["H", 3, "a convolution"]]')
    return tuple(Floor(parse_size(size), least, purpose) for size, least, purpose in floors)


def note_floors(arguments: Sequence[Notes], floors: Sequence[Floor]) -> None:
    """Makes every call check the floors. The first input carries the note."""
    if floors:
        first = next(each for each in arguments if "name" in each)
        added = ((str(size), least, purpose) for size, least, purpose in floors)
        first["floors"] = tuple(dict.fromkeys((*first.get("floors", ()), *added)))


def shape_note(shape: Shape) -> Notes:
    return {"shape": tuple(size if isinstance(size, int) else str(size) for size in shape)}


def noted_shape(notes: Notes) -> Shape | None:
    noted = notes.get("shape")
    if noted is None:
        return None
    if not isinstance(noted, tuple) or not all(isinstance(size, int | str) for size in noted):
        raise Error('gemmc.shape must be a list of sizes, such as ["M", 768]')
    return tuple(parse_size(size) if isinstance(size, str) else size for size in noted)


def dtype_of(element: ir.Type, noted: object) -> str:
    """Returns the dtype of a tensor in a signature. Bytes are s8 unless a note says otherwise."""
    return str(noted if str(element) == "i8" and noted in BYTE_DTYPES else format_of_type(element) or element)


def signature_of(function: ir.OpView) -> Signature:
    """Reads the signature of a function whose results have become arguments, as tensors, memrefs or pointers."""
    arguments = []
    if (tables := read_attribute(function, TENSORS)) is not None:
        described = [(None, notes) for notes in tables]
    else:
        types = [value.type for value in function.regions[0].blocks[0].arguments]
        described = list(zip(types, argument_notes(function), strict=False))
    for position, (type, notes) in enumerate(described):
        shape, dtype = noted_shape(notes), notes.get("dtype")
        if isinstance(type, ir.RankedTensorType | ir.MemRefType):
            dtype = dtype_of(type.element_type, dtype)
            if shape is None and DYNAMIC not in type.shape:
                shape = tuple(type.shape)
            elif shape is not None and not _fits(shape, type.shape):
                raise refuse(function, f"has a gemmc.shape on argument {position} that does not fit {type}")
        role = notes.get("role", "input")
        if shape is None or dtype is None or role not in get_args(Role):
            raise refuse(function, f"has no valid shape or role on argument {position}; run infer-signature first")
        name = str(notes.get("name", f"{role}{position}"))
        limits = tuple((parse_size(size), most) for size, most in notes.get("limits", {}).items())
        floors = floors_in(notes)
        arguments.append(
            Argument(name, role, dtype, shape, tuple(notes.get("in_place", ())), limits, floors, "updated" in notes)
        )
    signature = Signature(
        str(function.attributes["sym_name"].value), tuple(arguments), read_attribute(function, FAULTS, ())
    )
    for size in (size for argument in arguments for size in argument.shape):
        if not signature.sizes.keys() >= set(names_in(size)):
            raise refuse(function, f"has the size {size} in a gemmc.shape, but no input gives it")
    return signature


def _fits(shape: Shape, declared: list[int]) -> bool:
    return len(shape) == len(declared) and all(b in (DYNAMIC, a) for a, b in zip(shape, declared, strict=True))


def parameters(function: func.FuncOp, kind: str) -> list[ir.Value]:
    """Returns the arguments that `c-signature` added as `size`, `workspace` or `parallel_for`."""
    kinds = [notes.get("parameter") for notes in argument_notes(function)]
    if "workspace" not in kinds or "parallel_for" not in kinds:
        raise refuse(function, "has no workspace or parallel-for argument; run c-signature first")
    return [value for value, noted in zip(function.arguments, kinds, strict=True) if noted == kind]
