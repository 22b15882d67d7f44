"""What Dynamo sees of a call. It cannot follow our Python, so the call enters its graph whole.

The backend then runs that call on fake tensors, and records the operators that it is made of.
"""

from collections.abc import Callable
from typing import Any

import torch

import einsmith


def _by_name(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return getattr(einsmith, name)(*arguments, **options)


def _run(function: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return function(*arguments, **named)


torch.compiler.allow_in_graph(_by_name)

outside_graph: Callable[..., Any] = torch.compiler.disable(
    _run, reason="einsmith's compiled kernels, and calls with no tensor, run outside the graph"
)


def call(name: str, *arguments: Any, **options: Any) -> Any:
    """Stands for the public function of that name."""
    has_tensor = any(isinstance(x, torch.Tensor) for x in arguments)
    writes_tensor = options.get("out") is None or isinstance(options["out"], torch.Tensor)
    if has_tensor and writes_tensor and not callable(options.get("optimize")):
        return _by_name(name, arguments, options)
    return outside_graph(_by_name, (name, arguments, options), {})
