"""The header of an exported layer: `layer.h.in`, filled in."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from string import Template

from ..machine.features import ARM, TILE_PERMISSION, X86
from ..passes.core.limits import MAX_DIMENSION, MAX_ELEMENTS
from ..passes.core.signature import SIZE, Argument, Role, Signature
from ..passes.core.sizes import Size, Sum, Term, evaluate, factors, product, spell
from ..passes.machine.target import Target
from ..runtime.program import Program
from ..version import __version__
from .weights_file import ALIGNMENT, WeightsFile

_C_TYPES = {
    "f32": "float",
    "f64": "double",
    "s64": "int64_t",
    "s32": "int32_t",
    "s16": "int16_t",
    "s8": "int8_t",
    **dict.fromkeys(("bf16", "f16"), "uint16_t"),
    **dict.fromkeys(("u8", "fp8", "bool"), "uint8_t"),
}


def c_header(name: str, program: Program, weights: WeightsFile, explanation: Sequence[str]) -> str:
    signature, target = program.layer, program.target
    sizes = [_identifier("dim", size, position) for position, size in enumerate(signature.sizes)]
    every, size_parameters = (
        _names(signature, "input") | _names(signature, "output"),
        [f"int64_t {size}" for size in sizes],
    )
    given = {name: argument for name, argument in every.items() if argument.dtype != SIZE}
    template = Template((resources.files(__package__) / "layer.h.in").read_text("utf-8"))
    return template.substitute(
        name=name,
        version=__version__,
        explanation=_comment(explanation),
        includes=_includes(target),
        permission=" It also asks Linux to let the process use AMX." if "amx-tile" in target.features else "",
        cpu_checks=_code(_arm_checks(target) if target.architecture == "aarch64" else _x86_checks(target)),
        alignment=ALIGNMENT,
        weights_bytes=weights.size,
        digest=weights.digest,
        stamp=weights.stamp,
        stamp_bytes=len(weights.stamp),
        tensors=_comment(_describe(given, dict(zip(sizes, signature.sizes, strict=True)))),
        size_parameters=", ".join(size_parameters) or "void",
        size_arguments=", ".join(sizes),
        size_checks=_code(_size_checks(every, dict(zip(signature.sizes, sizes, strict=True)))),
        run_parameters=", ".join([*_declarations(given), *size_parameters]),
        run_arguments=", ".join([*given, *sizes]),
        kernel_parameters=", ".join(
            ["const void *const *, const void *const *", *size_parameters, "void *, gemmc_parallel_for_t *"]
        ),
        kernel_arguments=", ".join(["tensors, constants", *sizes, "workspace, parallel_for"]),
        tensor_table=", ".join(name if name in given else "NULL" for name in every),
        kernel_result="int64_t" if signature.faults else "void",
        faults=", ".join(["NULL", *map(_string, signature.faults)]),
        keep_fault="fault = " * bool(signature.faults),
        constant_table=", ".join([*(f"packed + {offset}" for offset in weights.offsets), "packed"]),
    )


def _size_checks(tensors: dict[str, Argument], sizes: dict[str, str]) -> Iterator[str]:
    for size in sizes.values():
        yield f'if ({size} < 0 || {size} > {MAX_DIMENSION}) return "{size} must be from 0 to {MAX_DIMENSION}";'

    def at_most(size: Size, most: int, otherwise: str) -> Iterator[str]:
        if evaluate(size, dict.fromkeys(sizes, MAX_DIMENSION), int) > most:
            yield f'if ({_in_doubles(size, sizes)} > {most}.0) return "{otherwise}";'

    for name, argument in tensors.items():
        for floor in argument.floors:
            message = _string(f"{floor.purpose} needs {floor.condition}")
            yield f"if ({_in_doubles(floor.size, sizes)} < {floor.least}.0) return {message};"
        yield from at_most(product(argument.shape), MAX_ELEMENTS, f"{name} is past the limit of 2^40 elements")
        for depth, most in argument.limits:
            yield from at_most(depth, most, f"a sum of over {most} products of 8-bit codes could overflow s32")


def _in_doubles(size: Size, sizes: dict[str, str]) -> str:
    """Spells a size as a C expression in doubles, so that no product can wrap round."""

    def spelled(term: Term) -> str:
        if isinstance(term, str):
            return sizes[term]
        if isinstance(term, Sum):
            parts = (
                f" {sign} {_in_doubles(part, sizes)}"
                for sign, side in (("+", term.added), ("-", term.taken))
                for part in side
            )
            return f"(0{''.join(parts)})"
        return f"floor(({_in_doubles(term.base, sizes)} {term.addend:+}) / {term.divisor})"

    factor, terms = factors(size)
    return " * ".join([f"{factor}.0", *map(spelled, terms)])


def _identifier(prefix: str, name: str, position: int) -> str:
    """Returns a C identifier for a user's name. The prefix keeps it from being a keyword or a macro."""
    return f"{prefix}_{name}" if re.fullmatch(r"[A-Za-z0-9_]{1,40}", name) else f"{prefix}{position}"


def _names(signature: Signature, role: Role) -> dict[str, Argument]:
    def name(argument: Argument, position: int) -> str:
        return _identifier("in", argument.name, position) if role == "input" else f"{role}{position}"

    return {name(argument, position): argument for position, argument in enumerate(signature.with_role(role))}


def _declarations(tensors: dict[str, Argument]) -> Iterator[str]:
    for name, argument in tensors.items():
        element = "void" if argument.role == "constant" else _C_TYPES[argument.dtype]
        yield f"{'' if argument.role == 'output' or argument.is_updated else 'const '}{element} *{name}"


def _describe(tensors: dict[str, Argument], sizes: dict[str, str]) -> list[str]:
    inputs = {argument.name: name for name, argument in tensors.items() if argument.role == "input"}
    rows = {}
    for name, argument in tensors.items():
        aliases = " or ".join(inputs[each] for each in argument.in_place if each in inputs)
        output = "an output that overlaps no other tensor" + f", unless it is exactly {aliases}" * bool(aliases)
        given = f"the input {argument.name!r}" + ", which is updated and overlaps no other" * argument.is_updated
        what = given if argument.role == "input" else output
        rows[name] = f"{argument.dtype}{spell(argument.shape)}: {what}"
    rows |= {name: f"the size {size}" for name, size in sizes.items()}
    return [f"{name:{max(map(len, rows))}}  {text}" for name, text in rows.items()]


def _comment(lines: Iterable[str]) -> str:
    """Escapes lines for a C comment, so that a user's names cannot end it, or join its lines with a trigraph."""
    printable = (line.encode("unicode_escape").decode("ascii") for line in lines)
    return "\n".join(" * " + re.sub(r"(?<=[*?])(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line) for line in printable)


def _string(text: str) -> str:
    """Spells text as a C literal, with all but its plainest characters in octal."""
    escaped = re.sub(rb"[^\w ,.:;<=>+()'-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def _code(lines: Iterable[str]) -> str:
    return "\n".join(f"    {line}" for line in lines)


def _includes(target: Target) -> str:
    if target.architecture == "x86_64":
        return "#include <cpuid.h>"
    return "#include <sys/sysctl.h>" if sys.platform == "darwin" else "#include <sys/auxv.h>"


def _x86_checks(target: Target) -> list[str]:
    lines = []
    for name in filter(X86.__contains__, target.features):
        leaf, subleaf, register, bit, state = X86[name]
        query = f"__get_cpuid_count({leaf}, {subleaf}, r, r + 1, r + 2, r + 3)"
        lines.append(f"if (!{query} || !(r[{register}] >> {bit} & 1) || (saved & {state:#x}) != {state:#x})")
        lines.append(f'    return "this CPU lacks {name}";')
    if lines:
        lines[:0] = [
            "unsigned r[4], saved = 0; /* the registers that the system saves */",
            "if (__get_cpuid(1, r, r + 1, r + 2, r + 3) && r[2] & bit_OSXSAVE)",
            '    __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");',
        ]
    if "amx-tile" in target.features:
        operands = ", ".join(f'"{register}"({value}L)' for register, value in zip("aDS", TILE_PERMISSION, strict=True))
        lines += [
            "long refused;",
            f'__asm__ volatile("syscall" : "=a"(refused) : {operands} : "rcx", "r11", "memory");',
            'if (refused) return "the system refuses this process amx-tile, which needs Linux 5.16";',
        ]
    return lines


def _arm_checks(target: Target) -> list[str]:
    lines = []
    for name in filter(ARM.__contains__, target.features):
        word, bit, sysctl = ARM[name]
        failure = f'return "this CPU lacks {name}";'
        if sys.platform == "darwin":
            query = f'int has = 0; size_t size = sizeof has; sysctlbyname("{sysctl}", &has, &size, NULL, 0);'
            lines.append(f"{{ {query} if (!has) {failure} }}")
        else:
            lines.append(f"if (!(getauxval({word}) >> {bit} & 1)) {failure}")
    return lines
