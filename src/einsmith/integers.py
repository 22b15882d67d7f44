"""Division that rounds up, exactly at any size."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def triangle(side: int) -> int:
    """Returns the number of elements on and below a square's diagonal."""
    return side * (side + 1) // 2
