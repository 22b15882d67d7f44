"""Contracts Dask arrays, as graphs of tasks that run our kernels.

Dask is touched only when one of its arrays arrives, by which time the caller has imported it.
"""

import sys
from collections.abc import Sequence
from typing import Any

from einsmith.frontends.subscripts import Subscripts
from einsmith.runtime.arrays import is_on_gpu, is_tensor
from einsmith.runtime.options import Options


def takes(given: Sequence[Any], out: Any) -> bool:
    """Tells whether a call should return a Dask array.

    A tensor or a GPU array among the operands sets the kind of the result instead.
    """
    kind = getattr(sys.modules.get("dask.array"), "Array", None)
    if kind is None:
        return False
    arrays = (*given, out)
    has_chunks = any(isinstance(x, kind) for x in arrays)
    return has_chunks and not any(is_tensor(x) or is_on_gpu(x) for x in arrays)


def contract(subscripts: str | Subscripts, given: Sequence[Any], options: Options) -> Any:
    from einsmith.dask import calls

    return calls.contract(subscripts, given, options)
