"""Programs that `torch.export` saved with an earlier release of einsmith still load and run."""

from pathlib import Path

import numpy as np
import pytest
from tensors import assert_same, torch

import einsmith.pytorch.operators  # noqa: F401

# Commit cc60535 saved this with PyTorch 2.13, from a module that returns:
#     es.einsum("ik,kj->ij", a, b)
#     es.contract("ik,jk->ij", z, z, alpha=0.5 - 2j, conj=[False, True])
#     es.conv(x, w, stride=2, padding=1)
#     es.conv_transpose(x, w.transpose(0, 1), stride=2, padding=1)
PROGRAM = Path(__file__).parents[1] / "released" / "operators.pt2"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch reads no later version's archive")
def test_a_saved_program_gives_what_pytorch_gives():
    rng = np.random.default_rng(0)
    shapes = [(3, 4), (4, 5), (3, 4), (3, 4), (1, 2, 5, 5), (3, 2, 3, 3)]
    a, b, real, imaginary, x, w = (torch.tensor(rng.integers(-4, 5, s)).float() for s in shapes)
    z = torch.complex(real, imaginary)
    expected = (
        a @ b,
        (0.5 - 2j) * z @ z.conj().T,
        torch.conv2d(x, w, stride=2, padding=1),
        torch.conv_transpose2d(x, w.transpose(0, 1), stride=2, padding=1),
    )
    program = torch.export.load(PROGRAM)
    called = {str(node.target) for node in program.graph.nodes}
    assert {"einsmith.product.default", "einsmith.convolve.default"} <= called
    for found, wanted in zip(program.module()(a, b, z, x, w), expected, strict=True):
        assert_same(found, wanted)
