"""The SeeDot language: what programs mean, and what bad ones are told."""

import numpy as np
import pytest
from seedot import convolve, normalise, save
from support import shared_file

from einsmith.micro.program.lowering import lower
from einsmith.micro.scales.calibration import calibrate
from einsmith.models.graph import Contraction, walk
from einsmith.models.seedot.files import read_seedot
from einsmith.models.seedot.translate import translate

HEAD = "let X = (3, 1) in [-9.0, 9.0] in\nlet A = (3, 3) in [-9.0, 9.0] in\n"
X = np.array([[1.0], [-2.0], [3.0]])
A = np.array([[1.0, 0, 2], [0, -1, 0], [4, 0, 0.5]])


def in_floats(graph, rows):
    return calibrate(lower(graph), np.atleast_2d(rows), {})[1]


def value_of(text, **options):
    return in_floats(translate(HEAD + text, lambda name: A, **options), X.T)[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A |*| X - X", A @ X - X),
        ("-A * X", -A @ X),
        ("+X - -X", 2 * X),
        ("A * X <*> X", A @ X * X),
        ("X^T <+> A[0] * A", (X.T + A[0]) @ A),
        ("X^T <-> A[2]", X.T - A[2]),
        ("A^T * X", A.T @ X),
        ("X - 1.0", X - 1),
        ("X * -1.5e0 + .5", 0.5 - 1.5 * X),
        ("2. * X // a comment\r\n", 2 * X),
        ("X[2 -1]", X[1]),
        ("X[-(1 - 2) * 2][0]", 3),
        ("$(i = [1:3]) X[i] + X[0]", 3),
        ("2.0 * $(i = [0:3]) X[i] * X[i][0]", 28),
        ("$(i = [0:3]) (i >= 0 ? X[i - 1] : X[2] * 10.0)", 29),
        ("X[1] + X[0] >= 0 ? X : X + X", 2 * X),
        ("X[0] - 1.0 >= 0 ? 1 : 2", 2),
        ("1 >= 0 ? 0 : 7 >= 0 ? 8 : 9", 9),
        ("sgn(X[0] - 1.0) + 2 * sgn(X[0])", 2),
        ("argmax(X <*> X - 2.0 * X + A[2][0] * 0.0)", 1),
        ("argmax(relu(-X <*> X))", 0),
        ("argmax(X) * argmax(X) + argmax(A)", 10),
        ("A[argmax(X)]", A[2]),
        ("let a = relu(X) in let b = tanh(X) in a + b + X", np.maximum(X, 0) + np.tanh(X) + X),
        ("tanh(X) <*> tanh(X)", np.tanh(X) ** 2),
        ("let a = X in let a = a + a in let a' = a in a'", 2 * X),
        ("let a = X in (let a = X + X in a) + a", 3 * X),
        ("let init = X in let loop = init in loop", X),
        ("let i = (2) in X[i]", 3),
        ("reshape(A * A, (9), (2, 1))", (A @ A).T),
        ("reverse(A, 1)[1:+2][0:+2] * X[0:+2][0:+1]", A[1:, :0:-1] @ X[:2]),
        ("A[1:+2][0:+3][1:+1][1:+2][0]", A[2, 1:]),
        ("let b = X in let b[0:+2][0:+1] = b[1:+2][0:+1] in b + X", [-1, 1, 6]),
        ("let b = X in let c = (let b[0:+1][0:+1] = X[2:+1][0:+1] in b) in b + c", [6, -4, 6]),
        ("let s = X in loop(t = [0:3], s) (let s = A * s in s + X)", A @ A @ A @ X + X),
        ("let s = X in loop(t = [0:2], s) (let old = s in let s = s + s in old)", 2 * X),
        ("let s = X in loop(t = [0:2], s) loop(u = [0:3], s) let s = 2.0 * s in s", 64 * X),
        ("let s = X in loop(t = [0:3], s) (let s = reverse(s, 0) in s)", X[::-1]),
        ("let s = X in loop(t = [0:3], s) t * 2", 4),
        (
            "let s = init([3, 1], 0.5) in let b = s in loop(t = [0:3], s) ("
            "let s = s + X in let b[t:+1][0:+1] = s[t:+1][0:+1] in b)",
            [1.5, -3.5, 9.5],
        ),
        ("let b = X in $(i = [0:2]) (let b[i:+1][0:+1] = init([1, 1], 0.0) in b)", [0, -2, 6]),
        ("let b = X in let c = X[1] >= 0 ? (let b[0:+1][0:+1] = b[1:+1][0:+1] in 1) : 0 in b", X),
        pytest.param("X" + " + X" * 3000, 3001 * X, marks=pytest.mark.slow),
        ("X" + " + X" * 100, 101 * X),
        ("let a = X in " * 3000 + "a", X),
        ("(" * 62 + "X" + ")" * 62, X),
        ("1 >= 0 ? X : X + 1.0 * relu(" * 20 + "X" + ")" * 20, X),
        ("X[" + "0 + 1 * -(" * 30 + "0" + ")" * 30 + "]", X[0]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_meaning(text, expected):
    np.testing.assert_allclose(value_of(text), np.ravel(expected))


def test_tanh_can_be_the_old_clip():
    assert value_of("tanh(0.4 * X)", clips_tanh=True).tolist() == [0.4, -0.8, 1]


IMAGE = "reshape(A, (1, 3, 3, 1), (1, 2))"
GROUPS = "{s 1 1}, {p 0 0 0 0}, {d 1 1}"


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("X`-1.0", "a sign sticks to its number"),
        ("X `X", "expected an operator or the end"),
        ("X `@ X", "but found '@'"),
        ("(X + X`", r"expected '\)', but found the end"),
        ("let `relu = X in X", "not reserved"),
        ("let B = (2, 2) in [`0, 1] in X", "a real number"),
        ("let `B = (2, 2) in [0.0, 1.0] in X", "4 elements, but 9 are given"),
        ("let `B = (9) in [1.0, 0.0] in X", "ends below its start"),
        ("let `B = (99999, 99999) in [0.0, 1.0] in X", "elements at most"),
        ("X + `(3, 1) in [0.0, 1.0]", "needs a name"),
        ("let weights = A in `wieghts * X", "did you mean weights"),
        ("X `* A", r"\(m, k\) and \(k, n\), but got \(3, 1\) and \(3, 3\)"),
        ("X `+ A", "two equal shapes"),
        ("2 `* X", "cannot mix ints and tensors"),
        ("A[0] `* X", "but got \\(3\\) and"),
        ("A `|*| A", r"\(k, 1\)"),
        ("A `<+> X", r"\(\.\.\., c\) and \(c\)"),
        ("A[0]`^T", "takes a matrix"),
        ("X`[3]", "index 3 is outside axis 0"),
        ("X`[0 - 1]", "index -1 is outside"),
        ("X`[X]", "an index is an int"),
        ("A`[2:+2][0:+3]", "2 elements from 2 reach outside"),
        ("A`[0:+2]", "one bracket for each axis"),
        ("let `A[0:+1][0:+1] = X in A", "takes the shape"),
        ("X `>= 0 ? 1 : 0", "an int or one element"),
        ("X[0] >= `1 ? 1 : 0", "the only number"),
        ("X[0] `>= 0 ? X : A", "both arms"),
        ("`sgn(X)", "exactly one element"),
        ("`reshape(A, (8), (1, 2))", "takes 8 elements"),
        ("`reshape(A, (9), (0, 1))", "counting from 1"),
        ("`reverse(A, 2)", "3 axes or more"),
        ("`$(i = [2:2]) X", "is empty"),
        ("`$(i = [0:2]) i", "sums tensors"),
        ("`loop(t = [1:3], X) X", "starts at 0"),
        ("loop(t = [0:3], X) (let `X = A in X)", "state must stay"),
        (f"`maxpool({IMAGE}, 2)", "must divide"),
        (f"`maxpool({IMAGE}, {{k 2 2}}, {{p 1 1 1 1}}, {{s 1 1}})", "padding must be 0"),
        (f"`maxpool({IMAGE}, {{k 4 1}}, {{p 0 0 0 0}}, {{s 1 1}})", "must fit"),
        (f"`conv2d({IMAGE}, reshape(A, (1, 3, 3, 1, 1), (1, 2)), {GROUPS}, {{g 2}})", "2 groups"),
        ("`mine(X, A)", "arguments of one type"),
        ("X[`99999999999]", "the limit"),
        ("`1e999 * X", "too large"),
        ("(" * 63 + "`" + "(" * 5000 + "X", "nests over 64 deep"),
        ("mbconv(X, [A, A`], [A, A, A])", "expected ',', but found ']'"),
    ],
    ids=lambda text: text[:40],
)
def test_errors_point_at_the_place(marked, message):
    with pytest.raises(ValueError, match=message) as caught:
        value_of(marked.replace("`", ""))
    first, line, caret = str(caught.value).split("\n")
    assert first.startswith(f"line 3, column {marked.index('`') + 1}: ")
    assert marked.partition("`")[2].startswith(line[caret.index("^") :])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("$(i = [0:4]) X[i]", r"line 3, column \d+: the index 3 reaches outside X\n.*\n +\^"),
        ("X[argmax(X) + 1]", r"line 3, column \d+: the index 3 reaches outside X\n.*\n +\^"),
        ("$(i = [0:99999]) $(j = [0:99999]) X", "line 3, .*: one inference runs over"),
        ("exp(999.0 * X)", "line 3, .* overflows"),
        ("argmax(X) * 2000000000", "over 32 bits"),
    ],
)
def test_errors_that_running_finds(text, message):
    with pytest.raises(ValueError, match=message):
        value_of(text)


def test_products_hold_statements_and_know_how_often_they_run():
    graph = translate(HEAD + "$(i = [0:4]) $(j = [0:5]) A * X", lambda name: A)
    ((product, repeats),) = [
        (x.operator, y) for x, y in walk(graph) if type(x.operator) is Contraction
    ]
    assert str(product.statement) == "y[i,j] = sum(x[i,k] * w[k,j])"
    assert (product.multiply_adds, repeats) == (9, 20)


def test_inverted_bottleneck(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"up": (1, 1, 1, 2, 4), "deep": (4, 3, 3, 1, 1), "down": (1, 1, 1, 4, 3)}
    shapes |= {f"{kind}{at}": (x,) for at, x in enumerate((4, 4, 3)) for kind in "mb"}
    given = {name: 2 * rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    text = "".join(
        f"let {x} = ({str(y).strip('(,)')}) in [-9.0, 9.0] in\n" for x, y in shapes.items()
    )
    text += """let X = (1, 5, 4, 2) in [-1.0, 1.0] in normaliseL2(
        mbconv(X, [up, m0, b0], [deep, m1, b1], [down, m2, b2], {s 2 1}, {p 1 1 0 1}))"""
    x = rng.uniform(-1, 1, (1, 5, 4, 2))
    y = np.clip((convolve(x, given["up"]) + given["b0"]) * given["m0"], 0, 6)
    y = np.clip(
        (convolve(y, given["deep"], (2, 1), (1, 1, 0, 1)) + given["b1"]) * given["m1"], 0, 6
    )
    y = normalise((convolve(y, given["down"]) + given["b2"]) * given["m2"])
    found = in_floats(read_seedot(save(tmp_path, text, **given)), x.ravel())
    np.testing.assert_allclose(found[0], y.ravel())


def write_tables(folder, **tables):
    for name, values in tables.items():
        np.savetxt(folder / name, np.atleast_2d(values), delimiter="\t")


@pytest.mark.parametrize("is_npy", [False, True])
def test_protonn_trainer_folder(is_npy, tmp_path):
    rng = np.random.default_rng(1)
    w, b, z = rng.normal(size=(4, 7)), rng.normal(size=(4, 9)), rng.normal(size=(3, 9))
    rows = rng.normal(5, 3, (50, 7))
    least, most = rows.min(axis=0), rows.max(axis=0)
    write_tables(tmp_path, B=b, Z=z, gamma=0.7, minMaxParams=[least, most])
    np.save(tmp_path / "W.npy", w.T) if is_npy else write_tables(tmp_path, W=w)
    points = (rows - least) / (most - least) @ w.T
    scores = np.exp(-0.49 * ((points[:, :, None] - b) ** 2).sum(axis=1)) @ z.T
    np.testing.assert_array_equal(
        in_floats(read_seedot(tmp_path), rows)[:, 0], scores.argmax(axis=1)
    )


@pytest.mark.parametrize(
    ("depth", "classes", "splits"), [(2, 4, "T"), (1, 1, "Theta"), (0, 3, "T")]
)
def test_bonsai_trainer_folder(depth, classes, splits, tmp_path):
    rng, nodes = np.random.default_rng(2), 2 ** (depth + 1) - 1
    z, t = rng.normal(size=(5, 7)), rng.normal(size=(nodes // 2, 5))
    w, v = rng.normal(size=(2, classes * nodes, 5))
    mean, spread = np.r_[rng.normal(size=6), 0], np.r_[rng.uniform(0.5, 2, 6), 1]
    write_tables(tmp_path, Z=z, W=w, V=v, Sigma=1.3, Mean=mean[:, None], Std=spread, **{splits: t})

    def label(row):
        h, node, scores = z @ ((np.r_[row, 1] - mean) / spread) / 5, 0, 0
        while True:
            scores = scores + w[node::nodes] @ h * np.tanh(1.3 * v[node::nodes] @ h)
            if node >= len(t):
                return scores.argmax() if classes > 1 else scores[0] > 0
            node = 2 * node + (1 if t[node] @ h > 0 else 2)

    rows = rng.normal(size=(50, 6))
    assert in_floats(read_seedot(tmp_path), rows)[:, 0].tolist() == list(map(label, rows))


def test_folders_that_are_not_whole(tmp_path):
    def refusal(path=tmp_path):
        with pytest.raises(ValueError, match=tmp_path.name) as caught:
            read_seedot(path)
        return str(caught.value)

    assert "has no .sd file" in refusal()
    assert "No such file" in refusal(tmp_path / "absent.sd")
    write_tables(tmp_path, B=A, gamma=1, W=A)
    assert "has no file Z" in refusal()
    assert "is no model" in refusal(tmp_path / "B")
    write_tables(tmp_path, Z=A[:, :2])
    assert "is 3 x 2, where the other files need 3 x 3" in refusal()
    save(tmp_path, HEAD + "A * X")
    assert "line 2, column 5: cannot read" in refusal()
    np.save(tmp_path / "A.npy", np.array([None] * 9))
    assert "not a whole .npy file of numbers" in refusal()
    np.save(tmp_path / "A.npy", A * np.nan)
    assert "holds nan at [0, 0]" in refusal()
    save(tmp_path, "1 + 1")
    assert "declares no input" in refusal()


@pytest.mark.parametrize(
    ("name", "clips_tanh", "right"),
    [
        ("protonn", False, 1796),
        ("bonsai", False, 1813),
        ("bonsai", True, 1810),
        ("fastgrnn", False, 1850),
    ],
)
def test_published_accuracy(name, clips_tanh, right):
    rows = np.load(shared_file("fixedpoint/datasets/mnist16/test.npy")).astype(float)
    labels = in_floats(
        read_seedot(shared_file(f"fixedpoint/models/{name}"), clips_tanh), rows[:, 1:]
    )
    assert (labels == rows[:, :1]).sum() == right
