"""What the passes say of their decisions. It loads without MLIR, as a cached layer must."""

from typing import NamedTuple


class Remark(NamedTuple):
    """A decision and its reason, for `explain()`. No pass reads one."""

    gemm: int | None
    topic: str
    text: str
