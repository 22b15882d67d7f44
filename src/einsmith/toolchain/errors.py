"""Apart from the rest, whose imports are slow, so that a caller can name these at no cost."""

C_REMEDY = "install gcc or clang, or run `pip install ziglang`"


class BuildError(RuntimeError):
    """No kernel can be built or loaded on this machine."""
