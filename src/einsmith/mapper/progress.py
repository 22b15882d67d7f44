"""Shows how far a long search has come, on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

from rich.console import Console
from rich.status import Status
from rich.text import Text

_QUIET_SECONDS = 1  # A search that ends sooner shows nothing.
_SECONDS_A_LINE = 10


@contextmanager
def search_progress(is_logged: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that takes a few words on how much of the work is done.

    A terminal or a notebook gets one line that changes. If `is_logged`, a file gets a few.
    """
    start = printed = monotonic()
    status: Status | None = None

    def show(done: str) -> None:
        nonlocal status, printed
        if (now := monotonic()) < start + _QUIET_SECONDS:
            return
        line = f"Searching: {done}, {now - start:.0f} s. Ctrl-C gives the best so far."
        if status:
            status.update(Text(line))
        elif (console := Console(stderr=True)).is_terminal or console.is_jupyter:
            status = stack.enter_context(Status(Text(line), console=console))
        elif is_logged and now >= printed + _SECONDS_A_LINE:
            printed = now
            print(line, file=sys.stderr, flush=True)

    with ExitStack() as stack:
        yield show
