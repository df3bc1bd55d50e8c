"""What a launcher has to know of each kernel."""

from typing import NamedTuple

COPY = -1  # in place of a kernel's number: a copy of so many bytes, to the first address from the second


class Frame(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    addresses: tuple[bool, ...]  # for each of its words, whether it is one
