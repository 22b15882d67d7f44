"""Puts a hook in front of a Python function, wherever that function is known.

The function's code is exchanged, and not its name. So the hook also serves every module, class and
cache that holds the function, and none is left with the hook afterwards. NumPy's
`__array_function__` and PyTorch's compilers know a function by its identity, which stays.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

# It is given a call's arguments and options, and returns None to leave the call to the host.
Hook = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def _hooked(*arguments: Any, _hook: Hook, _host: Any, **options: Any) -> Any:
    if (result := _hook(arguments, options)) is not None:
        return result
    return _host(*arguments, **options) if options else _host(*arguments)


def put_before(
    function: Any, make_hook: Callable[[Any], Hook], undo: ExitStack, body: Any = _hooked
) -> None:
    """`make_hook` is given a copy of the function as it was. Any but a plain one is left alone.

    The function runs the code of `body`, which must use none of its own module's names. It finds
    `_hook` and `_host` as keywords, or in place of those two strings, which saves 0.1 µs a call.
    """
    if (
        type(function) is not FunctionType
        or function.__closure__
        or "__wrapped__" in vars(function)
    ):
        return
    code, defaults = function.__code__, function.__kwdefaults__
    host = FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    host.__kwdefaults__, host.__annotations__ = defaults, function.__annotations__
    host.__qualname__ = function.__qualname__
    ours = {"_hook": make_hook(host), "_host": host}
    constants = tuple(ours.get(x, x) for x in body.__code__.co_consts)
    # In this order, and its reverse, a call from another thread works at every moment.
    replace(function, "__kwdefaults__", ours | (defaults or {}), undo)
    replace(function, "__code__", body.__code__.replace(co_consts=constants), undo)
    vars(function)["__wrapped__"] = host  # `inspect` then finds the host's signature and source.
    undo.callback(delattr, function, "__wrapped__")


def replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def is_inherited(instance: Any, base: type, *names: str) -> bool:
    """Whether the instance has these methods as the base's own module wrote them."""
    own = [getattr(getattr(instance, name, None), "__func__", None) for name in names]
    is_base = own == [getattr(base, name) for name in names]
    return is_base and all(x.__module__ == base.__module__ for x in own)
