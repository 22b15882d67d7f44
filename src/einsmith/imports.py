"""Acts on another library once the program has imported it, without importing it ourselves."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class ImportWatcher:
    """Calls `action` with the module: now if it is loaded, and else as soon as it is.

    It leaves finding and loading to the other finders, and only adds a step after them.
    """

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action = name, action
        if module := sys.modules.get(name):
            action(module)
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        # A new list disturbs no import that is walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self not in (finders := sys.meta_path):
            return None
        later = finders[finders.index(self) + 1 :]
        specs = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                # A zip file's modules share one loader.
                if module.__name__ == name and self in sys.meta_path:
                    self.cancel()
                    self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
