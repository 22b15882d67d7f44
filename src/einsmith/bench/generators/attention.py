"""Attention as index notation, with PyTorch's `scaled_dot_product_attention` as its peer."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from einsmith.frontends.cases import Case
from einsmith.frontends.formula import Formula

_PROGRAM = """
s[h,g,i,j] = {scores}
top[h,g,i] = max(s[h,g,i,j])
e[h,g,i,j] = exp(s[h,g,i,j] - top[h,g,i])
total[h,g,i] = sum(e[h,g,i,j])
out[h,g,i,c] = sum(e[h,g,i,j] * v[h,j,c]) / total[h,g,i]
"""
_DRAWN = 24
_WIDTHS = (32, 64, 64, 64, 80, 96, 128)
_MOST_HEADS = 128


@dataclass(frozen=True, kw_only=True)
class AttentionProgram(Formula):
    """Each of `h` heads of keys and values serves a group of `g` heads of queries."""

    is_causal: bool
    dtype: str = "float32"


def _program(
    heads: int, group: int, rows: int, length: int, width: int, is_causal: bool
) -> Formula:
    scores = f"sum(q[h,g,i,d] * k[h,j,d]) * {width**-0.5}"
    text = _PROGRAM.format(scores=f"where(j <= i, {scores}, -inf)" if is_causal else scores)
    sizes = {"h": heads, "g": group, "i": rows, "j": length, "d": width, "c": width}
    return AttentionProgram(text.strip(), sizes, {}, is_causal=is_causal)


def attention(seed: int) -> list[Case]:
    """Half of the drawn cases are causal. Of the others, some have fewer queries than keys."""
    draw = random.Random(seed)
    cases = [
        Case("long", _program(8, 1, 1024, 1024, 64, False)),
        Case("causal", _program(8, 1, 2048, 2048, 64, True)),
        Case("short", _program(96, 1, 128, 128, 32, False)),
    ]
    for number in range(1, _DRAWN + 1):
        is_causal, bits = number % 2 == 0, draw.uniform(6.5, 11.5)
        length = 2 ** round(bits) if draw.random() < 0.5 else round(2**bits)
        rows = length if is_causal or draw.random() < 0.7 else length // draw.randint(2, 8)
        width, group = draw.choice(_WIDTHS), draw.choice((1, 1, 1, 4))
        heads = round(10 ** draw.uniform(8.3, 9) / (group * rows * length * width))
        program = _program(min(max(heads, 1), _MOST_HEADS), group, rows, length, width, is_causal)
        cases.append(Case(f"{'causal' if is_causal else 'full'}{number:02}", program))
    return cases


def attention_call(program: AttentionProgram, tensors: Sequence[Any]) -> Callable[[], Any]:
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = tensors
    given = q.flatten(0, 1)[None], k[None], v[None]
    options: dict[str, Any] = {"is_causal": program.is_causal, "enable_gqa": q.shape[1] > 1}
    return lambda: scaled_dot_product_attention(*given, **options).view(q.shape)
