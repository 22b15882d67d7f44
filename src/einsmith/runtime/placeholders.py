"""autoray's lazy arrays, with which cotengra traces a contraction to jit it or fold constants."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from einsmith.frontends.equation import bind
from einsmith.frontends.subscripts import Subscripts, parse
from einsmith.runtime.arrays import shape_of
from einsmith.runtime.options import Options


def among(given: Sequence[Any]) -> list[Any]:
    """autoray is touched only if the caller has imported it."""
    kind = getattr(sys.modules.get("autoray.lazy"), "LazyArray", None)
    return [x for x in given if isinstance(x, kind)] if kind else []


def deferred(
    run: Callable[..., Any], subscripts: str | Subscripts, given: Sequence[Any], options: Options
) -> Any:
    """Returns another lazy array, which makes the call once its operands have values."""

    def einsmith_contract(*operands: Any) -> Any:
        return run(subscripts, operands, options)

    parsed = parse(subscripts) if isinstance(subscripts, str) else subscripts
    shape = bind(parsed, [shape_of(x, at) for at, x in enumerate(given)]).output_shape
    lazy = among(given)
    return lazy[0].to(einsmith_contract, tuple(given), shape=shape, deps=tuple(lazy))
