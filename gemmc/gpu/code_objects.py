"""Makes LLVM's relocatable file for AMD into the shared object that the runtime loads, and reads what its kernels use.

No linker comes with llvmlite, and this is very little linking: the only reference is from each kernel's descriptor to
its code. The formats are those of the ELF standard and of LLVM's "User Guide for AMDGPU Backend".
"""

import struct
from typing import NamedTuple

from ..passes.core.errors import InternalError
from ..passes.core.integers import round_up

_HEADER, _SEGMENT, _SECTION = (
    struct.Struct("<16sHHIQQQIHHHHHH"),
    struct.Struct("<IIQQQQQQ"),
    struct.Struct("<IIQQQQIIQQ"),
)
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")

_PROGBITS, _SYMTAB, _STRTAB, _RELA, _HASH, _DYNAMIC, _NOTE, _DYNSYM = 1, 2, 3, 4, 5, 6, 7, 11  # kinds of section
_PT_LOAD, _PT_DYNAMIC, _PT_NOTE = 1, 2, 4
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 4, 5, 6, 10, 11
_WRITTEN, _LOADED, _EXECUTED = 1, 2, 4  # a section's flags
_ET_DYN, _STB_GLOBAL, _R_AMDGPU_REL64, _PAGE = 3, 1, 5, 4096

# The result's sections, from 1: the kind, the flags, the alignment, the one that it links to, and the size of an entry.
_LAYOUT = {
    ".note": (_NOTE, _LOADED, 4, 0, 0),
    ".dynsym": (_DYNSYM, _LOADED, 8, 4, _SYMBOL.size),
    ".hash": (_HASH, _LOADED, 4, 2, 4),
    ".dynstr": (_STRTAB, _LOADED, 1, 0, 0),
    ".rodata": (_PROGBITS, _LOADED, 64, 0, 0),
    ".text": (_PROGBITS, _LOADED | _EXECUTED, _PAGE, 0, 0),
    ".dynamic": (_DYNAMIC, _LOADED | _WRITTEN, _PAGE, 4, 16),
    ".symtab": (_SYMTAB, 0, 8, 9, _SYMBOL.size),  # the same symbols again: this is where ROCm's loader looks
    ".strtab": (_STRTAB, 0, 1, 0, 0),
    ".shstrtab": (_STRTAB, 0, 1, 0, 0),
}
# Its segments: the kind, the first section (none, for the headers) and the last, and the permissions.
_SEGMENTS = (
    (_PT_LOAD, None, ".rodata", 0b100),
    (_PT_LOAD, ".text", ".text", 0b101),
    (_PT_LOAD, ".dynamic", ".dynamic", 0b110),
    (_PT_DYNAMIC, ".dynamic", ".dynamic", 0b110),
    (_PT_NOTE, ".note", ".note", 0b100),
)


class _Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: str
    value: int
    size: int


def _text_at(strings: bytes, start: int) -> str:
    return strings[start : strings.index(0, start)].decode()


def _read(file: bytes) -> tuple[dict[str, bytes], list[_Symbol]]:
    *_, start, _, _, _, _, _, count, of_names = _HEADER.unpack_from(file)
    headers = list(_SECTION.iter_unpack(file[start : start + count * _SECTION.size]))
    contents = [file[offset : offset + size] for _, _, _, _, offset, size, *_ in headers]
    names = [_text_at(contents[of_names], each[0]) for each in headers]
    symbols = [
        _Symbol(_text_at(contents[header[6]], name), info, other, names[section] if section < count else "", *rest)
        for header, table in zip(headers, contents, strict=True)
        if header[1] == _SYMTAB
        for name, info, other, section, *rest in _SYMBOL.iter_unpack(table)
    ]
    return dict(zip(names, contents, strict=True)), symbols


def _strings(names: list[str]) -> tuple[bytes, list[int]]:
    table = b"\0" + b"".join(name.encode() + b"\0" for name in names)
    return table, [table.index(b"\0%s\0" % name.encode()) + 1 for name in names]


def link(relocatable: bytes) -> bytes:
    given, symbols = _read(relocatable)
    relocations = list(_RELOCATION.iter_unpack(given.get(".rela.rodata", b"")))
    if ".rela.text" in given or any(kind != _R_AMDGPU_REL64 for _, kind, *_ in relocations):
        raise InternalError("a kernel refers to something outside itself")
    exported = [each for each in symbols if each.info >> 4 == _STB_GLOBAL]
    (dynstr, name_offsets), (shstrtab, section_names) = _strings([each.name for each in exported]), _strings([*_LAYOUT])
    count = len(exported) + 1
    contents = {name: bytearray(given.get(name, b"")) for name in _LAYOUT} | {
        **dict.fromkeys((".dynsym", ".symtab"), bytearray(count * _SYMBOL.size)),
        ".hash": bytearray(struct.pack(f"<{3 + count}I", 1, count, count - 1, 0, *range(count - 1))),  # one chain
        **dict.fromkeys((".dynstr", ".strtab"), bytearray(dynstr)),
        ".dynamic": bytearray(6 * 16),
        ".shstrtab": bytearray(shstrtab),
    }

    # Each section's address is its offset in the file.
    starts, end = {}, _HEADER.size + len(_SEGMENTS) * _SEGMENT.size
    for name, (_, _, alignment, _, _) in _LAYOUT.items():
        starts[name] = round_up(end, alignment)
        end = starts[name] + len(contents[name])

    for offset, _, number, addend in relocations:
        target = starts[symbols[number].section] + symbols[number].value + addend
        struct.pack_into("<q", contents[".rodata"], offset, target - starts[".rodata"] - offset)
    for number, (each, at) in enumerate(zip(exported, name_offsets, strict=True), 1):
        place = list(_LAYOUT).index(each.section) + 1, starts[each.section] + each.value, each.size
        _SYMBOL.pack_into(contents[".dynsym"], number * _SYMBOL.size, at, each.info, each.other, *place)
    tables = _DT_HASH, starts[".hash"], _DT_STRTAB, starts[".dynstr"], _DT_SYMTAB, starts[".dynsym"]
    struct.pack_into("<10Q", contents[".dynamic"], 0, *tables, _DT_STRSZ, len(dynstr), _DT_SYMENT, _SYMBOL.size)

    identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack_from(relocatable)
    sizes = _HEADER.size, _SEGMENT.size, len(_SEGMENTS), _SECTION.size, len(_LAYOUT) + 1, len(_LAYOUT)
    file = _HEADER.pack(identity, _ET_DYN, machine, version, 0, _HEADER.size, round_up(end, 8), flags, *sizes)
    for kind, first, last, permissions in _SEGMENTS:
        size = starts[last] + len(contents[last]) - (start := starts[first] if first else 0)
        file += _SEGMENT.pack(kind, permissions, start, start, start, size, size, _PAGE if kind == _PT_LOAD else 4)
    for name, content in contents.items():
        file = file.ljust(starts[name], b"\0") + content
    file = file.ljust(round_up(end, 8) + _SECTION.size, b"\0")
    for at, (name, (kind, flags, alignment, linked, entry)) in zip(section_names, _LAYOUT.items(), strict=True):
        extent = starts[name] * bool(flags), starts[name], len(contents[name])
        file += _SECTION.pack(at, kind, flags, *extent, linked, kind in (_DYNSYM, _SYMTAB), min(alignment, 256), entry)
    return file


class Resources(NamedTuple):
    registers: int  # vector and accumulator ones, for each thread, in the steps of 8 that they are handed out in
    shared_bytes: int
    spilled_bytes: int  # for each thread


def resources(code_object: bytes) -> dict[str, Resources]:
    """Returns the registers and memory that each kernel uses, by its name, as its descriptor gives them."""
    found = {}
    for symbol in (each for each in _read(code_object)[1] if each.name.endswith(".kd")):
        shared, private, settings = struct.unpack_from("<II40xI", code_object, symbol.value)
        found[symbol.name.removesuffix(".kd")] = Resources(8 * (settings % 64 + 1), shared, private)
    return found
