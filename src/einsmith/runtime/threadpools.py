"""Makes `threadpoolctl.threadpool_limits` limit our threads too.

A limit reaches only the libraries that are registered when it is set, which may be before our first
call. Importing threadpoolctl takes time and changes the environment, so we register when the
program imports it.
"""

from functools import partial
from typing import Any

from einsmith.imports import ImportWatcher


def register_when_imported(version: str) -> None:
    ImportWatcher("threadpoolctl", partial(_register, version))


def _register(version: str, threadpoolctl: Any) -> None:
    if not hasattr(threadpoolctl, "register"):  # Another package may bring its own old copy.
        return

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "einsmith"
        # A controller must name a loaded library. Ours load late, but NumPy's is always there.
        filename_prefixes = ("_multiarray_umath",)

        def get_num_threads(self) -> int:
            from einsmith.runtime.threads import get_num_threads

            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            from einsmith.runtime.threads import limit_threads

            limit_threads(num_threads)

        def get_version(self) -> str:
            return version

    threadpoolctl.register(Controller)
