"""Defines the toolchain's errors, so that a caller can name them without its slow imports."""

C_REMEDY = "install gcc or clang, or run `pip install ziglang`"


class BuildError(RuntimeError):
    """No kernel can be built or loaded on this machine. The message ends with any remedy."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)
        self.cause, self.remedy = cause, remedy


class NoRoomError(BuildError):
    """The folder to build in is full, or cannot hold code."""


class BuildInterruptedError(BuildError):
    """A signal stopped the compiler, which may well work otherwise."""
