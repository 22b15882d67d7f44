"""Write the tensor expression; get the fastest code for your hardware.

The names in `__all__` and `einsmith.integrations.pyscf` are public. Everything else is private.
"""

from einsmith.contractions import contract, einsum, einsum_path, tensordot, transpose
from einsmith.kernel import Kernel, compile
from einsmith.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "Kernel",
    "compile",
    "contract",
    "einsum",
    "einsum_path",
    "get_num_threads",
    "set_num_threads",
    "tensordot",
    "transpose",
]
