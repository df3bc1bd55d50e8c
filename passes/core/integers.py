"""Division that rounds up."""


def ceildiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, step: int) -> int:
    return ceildiv(size, step) * step
