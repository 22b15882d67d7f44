"""Trimmed C++ must do what the whole does, for every value that it was told a name may take."""

import subprocess

import numpy as np
import pytest
from support import seeds

from einsmith.export.trimming.folding import Assumptions
from einsmith.export.trimming.linking import trimmed_alone

VALUES = {"ON": [1], "OFF": [0], "SOME": [0, 2], "KIND": ["Copy::FAST"]}
VALUES |= {name: [name] for name in ("Copy::FAST", "Copy::SLOW")}
ASSUMED = Assumptions(never=frozenset({"Half"}), possible=VALUES, is_cpp=True)
ATOMS = ["ON", "OFF", "!ON", "!OFF", "SOME", "SOME > 1", "SOME < 3", "y", "y == 1", "!y"]
ATOMS += ["KIND == Copy::FAST", "KIND != Copy::FAST", "KIND == Copy::SLOW"]


def condition(rng, atoms, depth=2):
    if not depth or rng.random() < 0.5:
        return rng.choice(atoms)
    text = rng.choice([" && ", " || "]).join(condition(rng, atoms, depth - 1) for _ in range(2))
    return f"({text})" if depth == 1 and rng.random() < 0.5 else text


def statements(rng, margin, depth):
    def action():
        return f"x = x * 31 + ({rng.choice(ATOMS)} ? {rng.integers(99)} : y + 1);"

    def inner():
        return statements(rng, margin + "    ", depth - 1)

    def test():
        return f"if ({condition(rng, ATOMS)})"

    forms = [
        lambda: action(),
        lambda: f"{test()} {action()}",
        lambda: f"{test()} {action()}\n{margin}else {test()} {action()}\n{margin}else {action()}",
        lambda: f"{test()} {{\n{inner()}{margin}}}",
        lambda: f"{test()} {{\n{inner()}{margin}}} else {test()} {{\n{inner()}{margin}}}",
        lambda: f"{test()} {{\n{inner()}{margin}}} else {{\n{inner()}{margin}}}",
        lambda: f"for (int i = 0; i < {rng.choice(ATOMS[:2])}; i++) {{\n{inner()}{margin}}}",
    ]
    text = "".join(f"{margin}{forms[at]()}\n" for at in rng.integers(7 if depth else 3, size=2))
    if depth and rng.random() < 0.3:
        first, second = (condition(rng, ATOMS[:7]) for _ in range(2))
        text += f"#if {first}\n{inner()}#elif {second}\n{inner()}#else\n{inner()}#endif\n"
    return text


@seeds(1, 20)
def test_folding_keeps_the_meaning(seed, tmp_path):
    rng = np.random.default_rng(seed)
    functions = "".join(
        f"unsigned f{at}(unsigned x, int y) {{\n{statements(rng, '    ', 2)}    return x;\n}}\n"
        for at in range(100)
    )
    calls = "".join(f'printf("%u %u\\n", f{at}(1, 0), f{at}(1, 1));' for at in range(100))

    def printed(text, some):
        head = "#include <stdio.h>\nenum class Copy { FAST, SLOW };\n"
        (tmp_path / "a.cpp").write_text(f"{head}{text}int main() {{ {calls} }}")
        macros = ["-DON=1", "-DOFF=0", f"-DSOME={some}", "-DKIND=Copy::FAST"]
        subprocess.run(["g++", *macros, "a.cpp"], cwd=tmp_path, check=True)
        return subprocess.check_output(tmp_path / "a.out")

    trimmed = trimmed_alone(functions, {f"f{at}" for at in range(100)}, ASSUMED)
    assert len(trimmed) < 0.7 * len(functions)
    assert all(printed(trimmed, some) == printed(functions, some) for some in VALUES["SOME"])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if constexpr (ON && N > 1) g(); else h();", "if constexpr (N > 1) g(); else h();"),
        ("g<Pair<T, N * ON>>(x < 2, x >> 1);", "g<Pair<T, N>>(x < 2, x >> 1);"),
        ("int &y = x; y = 1;", "int &y = x; y = 1;"),
        ("int &y = x; Pair<T, 2> z; if (OFF) g(y, z); h();", "h();"),
        ("const auto [y, z] = g(); h(y);", "const auto [y, z] = g(); h(y);"),
        ("const auto y = [&] { g(); }; if (OFF) y(); h();", "h();"),
        ("each<2>([&](auto n) { if (ON) g(n); });", "each<2>([&](auto n) { g(n); });"),
        ("UNROLL for (const T y : x) g(y + OFF);", "UNROLL for (const T y : x) g(y);"),
    ],
)
def test_what_only_cpp_has(body, expected):
    head = "template <class T, int N> void f(T &x, int unused)"
    text = trimmed_alone(f"{head} {{ {body} }}", {"f"}, ASSUMED)
    assert " ".join(text.split()) == f"{head} {{ {expected} }}"


def test_what_nothing_reaches_goes_with_its_comment():
    text = """\
/* This heading stays. */

/* Only `unused` needs it. */
#define TWICE(x) (2 * (x))

/* Both overloads widen. */
float widen(Half x) { return x; }
float widen(BFloat16 x) { return x; }

struct Pair {
    int first, padding;
    [[maybe_unused]] int spare;

    int unused() { return TWICE(first); }
};

float wanted(Pair pair) {
    const int idle = 3;
    return widen(pair.first);
}

static_assert(sizeof(Pair) >= 8);

/* This heading goes. */

int recursive(int x) { return x ? recursive(x - 1) : 0; }
"""
    expected = """\
/* This heading stays. */

/* Both overloads widen. */
float widen(BFloat16 x) { return x; }

struct Pair { int first, padding; };

float wanted(Pair pair) { return widen(pair.first); }

static_assert(sizeof(Pair) >= 8);"""
    assert trimmed_alone(text, {"wanted"}, ASSUMED) == expected
