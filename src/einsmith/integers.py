"""Division that rounds up, exactly at any size."""


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
