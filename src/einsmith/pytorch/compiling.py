"""What Dynamo sees of a call. It cannot follow our Python, so the call enters its graph whole.

The backend then runs that call on fake tensors, and records the operators that it is made of.
"""

from collections.abc import Callable
from typing import Any

import torch

from einsmith.pytorch.public import FUNCTIONS, KERNELS


def _by_name(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return (FUNCTIONS.get(name) or KERNELS[name])(*arguments, **options)


def _run(function: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return function(*arguments, **named)


torch.compiler.allow_in_graph(_by_name)

# Calls with no tensor go through this.
outside_graph: Callable[..., Any] = torch.compiler.disable(_run)


def call(name: str, /, *arguments: Any, **options: Any) -> Any:
    """Stands for the public function or the compiled kernel of that name."""
    is_listed = len(arguments) == 2 and isinstance(arguments[1], (list, tuple))
    operands = (arguments[0], *arguments[1]) if is_listed else arguments or options.values()
    has_tensor = any(isinstance(x, torch.Tensor) for x in operands)
    out = options.get("out")
    outs = out if isinstance(out, (list, tuple)) else (out,)
    writes_tensor = all(x is None or isinstance(x, torch.Tensor) for x in outs)
    if has_tensor and writes_tensor and not callable(options.get("optimize")):
        return _by_name(name, arguments, options)
    return outside_graph(_by_name, (name, arguments, options), {})
