"""Makes `threadpoolctl.threadpool_limits` limit our threads too.

A limit reaches only the libraries that are registered when it is set, which may be before our first
call. Importing threadpoolctl takes time and changes the environment, so we register when the
program imports it.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_MODULE = "threadpoolctl"


def register_when_imported(version: str) -> None:
    if sys.modules.get(_MODULE):
        _register(version)
    else:
        sys.meta_path.insert(0, _ImportWatcher(version))


class _ImportWatcher:
    """Leaves finding and loading to the other finders, and only adds a step after them."""

    def __init__(self, version: str) -> None:
        self._version = version

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _MODULE:  # A zip file's modules share one loader.
                    _register(self._version)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def _register(version: str) -> None:
    import threadpoolctl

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
