"""AMD's matrix instructions, lane by lane, after its Matrix Instruction Calculator."""

import numpy as np

# Each builtin's operand type, side and depth.
BUILTINS = {
    "f32_32x32x2f32": ("float", 32, 2),
    "f32_16x16x4f32": ("float", 16, 4),
    "f32_32x32x8f16": ("_Float16", 32, 8),
    "f32_16x16x16f16": ("_Float16", 16, 16),
    "f32_32x32x8bf16_1k": ("short", 32, 8),
    "f32_16x16x16bf16_1k": ("short", 16, 16),
    "f32_32x32x4bf16": ("short", 32, 4),
    "f32_16x16x8bf16": ("short", 16, 8),
    "f64_16x16x4f64": ("double", 16, 4),
    "i32_32x32x8i8": ("signed char", 32, 8),
    "i32_16x16x16i8": ("signed char", 16, 16),
    "i32_32x32x16_i8": ("signed char", 32, 16),
    "i32_16x16x32_i8": ("signed char", 16, 32),
}


def cells(builtin):
    """For each element of A, B and D, its lane and its place in that lane's vector."""
    item_type, side, depth = BUILTINS[builtin]
    i, k = np.indices((side, depth))
    items = side * depth // 64
    a = np.stack([i + side * (k // items), k % items], -1)
    i, j = np.indices((side, side))
    if item_type == "double":
        d = [j + 16 * (i % 4), i // 4]
    elif side == 16:
        d = [j + 16 * (i // 4), i % 4]
    else:
        d = [j + 32 * (i // 4 % 2), 4 * (i // 8) + i % 4]
    return {"A": a, "B": a.transpose(1, 0, 2), "D": np.stack(d, -1)}


def header():
    lines = ['#include "amd_primitives.h"']
    for builtin, (item_type, _, _) in BUILTINS.items():
        lines.append(
            f"auto __builtin_amdgcn_mfma_{builtin}(auto a, auto b, auto c, int, int, int) {{"
        )
        for name, table in cells(builtin).items():
            values = str(table.tolist()).replace("[", "{").replace("]", "}")
            lines.append(f"static const emulated::Cell {name}[][{table.shape[1]}] = {values};")
        lines.append(f"return emulated::mfma<{item_type}>(A, B, D, a, b, c); }}")
    return "\n".join(lines)
