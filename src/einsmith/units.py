"""Quantities as people read them."""


def format_seconds(seconds: float) -> str:
    if seconds >= 999.5:
        return f"{seconds:,.0f} s"
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count:.0f} B"


def _with_prefix(value: float, prefixes: tuple[str, ...]) -> str:
    """The prefixes rise by thousands."""
    at = sum(value >= 0.9995 * 1000**power for power in range(1, len(prefixes)))
    return f"{value / 1000**at:.3g}{prefixes[at]}"


def format_count(count: float) -> str:
    return _with_prefix(count, ("", "k", "M", "G", "T", "P", "E"))


def format_flops(per_second: float) -> str:
    rate = per_second / 1e9
    return _with_prefix(rate, (" G", " T", " P")) + "FLOP/s"


def format_picojoules(energy: float) -> str:
    return _with_prefix(energy, (" pJ", " nJ", " uJ", " mJ", " J", " kJ"))
