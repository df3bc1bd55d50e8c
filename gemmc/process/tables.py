"""Tables for a terminal."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Lays the rows out as lines of a table.

    `sides` has < or > for each column. Cells may hold names from users' files, so control characters are hidden.
    """
    rows = [["".join(c if c.isprintable() else "?" for c in cell) for cell in row] for row in rows]
    formats = [f"{side}{max(map(len, column))}" for side, column in zip(sides, zip(*rows, strict=True), strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]
