"""Importing this registers `torch.ops.einsmith`, which a saved program needs before it is loaded.

It also gathers what the public functions use of the adapter. Those names are private.
"""

from einsmith.pytorch.contractions import run as contract
from einsmith.pytorch.convolutions import run as convolve
from einsmith.pytorch.program import run as run_program
from einsmith.pytorch.scales import traced_scales
from einsmith.pytorch.tensors import example_of

__all__ = ["contract", "convolve", "example_of", "run_program", "traced_scales"]
