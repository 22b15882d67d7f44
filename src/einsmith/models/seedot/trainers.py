"""Writes the SeeDot program for a folder that EdgeML's ProtoNN or Bonsai trainer saved."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from einsmith.ir.dtypes import Array
from einsmith.models.data.tables import read_array, read_table

_SUFFIXES = ("", ".npy", ".tsv", ".csv", ".txt")


class TrainerProgram(NamedTuple):
    text: str
    parameters: Mapping[str, Array]


class _Folder:
    """A trainer's folder. Files are found in any letter case, with or without a table's suffix."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files = sorted(
            x for x in path.iterdir() if x.suffix.lower() in _SUFFIXES and x.is_file()
        )

    def find(self, *names: str) -> Path | None:
        found = [x for x in self._files if x.stem.lower() in map(str.lower, names)]
        if found[1:]:
            raise ValueError(f"{self.path} has both {found[0].name} and {found[1].name}; keep one")
        return found[0] if found else None

    def matrix(self, *names: str, rows: int | None = None, columns: int | None = None) -> Array:
        if not (path := self.find(*names)):
            raise ValueError(f"{self.path} has no file {' or '.join(names)}")
        values = read_table(path).values
        if columns == 1 and values.shape[0] == 1:
            values = values.T
        wanted = (rows or values.shape[0], columns or values.shape[1])
        if values.shape != wanted:
            found, needed = ("{} x {}".format(*shape) for shape in (values.shape, wanted))
            raise ValueError(f"{path} is {found}, where the other files need {needed}")
        return values


def write_program(path: Path) -> TrainerProgram | None:
    folder = _Folder(path)
    if folder.find("gamma") or folder.find("B"):
        return _protonn(folder)
    return _bonsai(folder) if folder.find("Sigma") or folder.find("V") else None


def _declared(features: int, parameters: Mapping[str, Array], lines: list[str]) -> TrainerProgram:
    """Puts declarations before the lines. The input's range is left to the calibration rows."""
    declarations = [f"let X = ({features}, 1) in [-1e30, 1e30] in"] + [
        f"let {name} = {x.shape} in [{x.min():e}, {x.max():e}] in" for name, x in parameters.items()
    ]
    return TrainerProgram("\n".join(declarations + lines), parameters)


def _protonn(folder: _Folder) -> TrainerProgram:
    prototypes = folder.matrix("B")
    dimensions, count = prototypes.shape
    is_transposed = (path := folder.find("W")) and path.suffix.lower() == ".npy"
    if is_transposed:
        projection = folder.matrix("W", columns=dimensions).T
    else:
        projection = folder.matrix("W", rows=dimensions)
    features = projection.shape[1]
    gamma = folder.matrix("gamma", rows=1, columns=1).item()
    parameters = {"W": projection, "B": prototypes.T[:, :, None]}
    parameters["Z"] = folder.matrix("Z", columns=count).T[:, :, None]
    point = "W |*| X"
    if folder.find("minMaxParams"):
        least, most = folder.matrix("minMaxParams", rows=2, columns=features)
        parameters["W"] = projection / np.where(most > least, most - least, 1)
        parameters["centre"] = parameters["W"] @ least[:, None]
        point += " - centre"
    lines = [
        f"let point = {point} in",
        f"let scores = $(k = [0:{count}]) (",
        "  let gap = point - B[k] in",
        f"  let near = exp({-gamma * gamma:.17e} * (gap^T * gap)) in",
        "  Z[k] * near) in",
        "argmax(scores)",
    ]
    return _declared(features, parameters, lines)


def _bonsai(folder: _Folder) -> TrainerProgram:
    projection = folder.matrix("Z")
    dimensions, features = projection.shape[0], projection.shape[1] - 1
    linear = folder.matrix("W", columns=dimensions)
    gates = folder.matrix("V", rows=len(linear), columns=dimensions)
    splits = np.empty((0, dimensions))
    if (path := folder.find("T", "Theta")) is None or _has_content(path):
        splits = folder.matrix("T", "Theta", columns=dimensions)
    nodes = 2 * len(splits) + 1
    depth, (classes, left_over) = nodes.bit_length() - 1, divmod(len(linear), nodes)
    if nodes & (nodes + 1) or left_over:
        counts = f"T has {len(splits)} rows and W has {len(linear)}"
        raise ValueError(f"{folder.path} holds no complete tree: {counts}")
    mean, spread = (folder.matrix(x, rows=features + 1, columns=1)[:-1] for x in ("Mean", "Std"))
    weights = projection[:, :-1] / np.where(spread == 0, 1, spread).T / dimensions
    sigma = folder.matrix("Sigma", rows=1, columns=1).item()
    parameters = {
        "Z": weights,
        "centre": weights @ mean - projection[:, -1:] / dimensions,
        "W": linear.reshape(classes, nodes, dimensions).transpose(1, 0, 2),
        "V": gates.reshape(classes, nodes, dimensions).transpose(1, 0, 2) * sigma,
    }
    if depth:
        parameters["T"] = splits[:, None, :]
    lines = ["let h = Z |*| X - centre in", "let node0 = 0 in"]
    for level in range(depth):
        node = f"node{level}"
        lines.append(f"let node{level + 1} = T[{node}] * h >= 0 ? 2*{node} + 1 : 2*{node} + 2 in")
    parts = (f"((W[node{x}] * h) <*> tanh(V[node{x}] * h))" for x in range(depth + 1))
    lines += [
        f"let scores = {' + '.join(parts)} in",
        f"{'argmax' if classes > 1 else 'sgn'}(scores)",
    ]
    return _declared(features, parameters, lines)


def _has_content(path: Path) -> bool:
    """Tells whether a file holds anything. A tree of one node has an empty file of splits."""
    if path.suffix.lower() == ".npy":
        return bool(read_array(path).size)
    return bool(path.read_bytes().strip())
