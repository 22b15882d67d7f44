"""Reads whatever `map` takes as a problem into a list of layers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from os.path import isdir, isfile
from pathlib import Path
from typing import Any

from einsmith.files import errors_in
from einsmith.frontends import presets
from einsmith.frontends.cases import Case, driver_cases, published, read_cases, with_each_pass
from einsmith.frontends.convolution import whole_number
from einsmith.frontends.documents import check_known, unknown
from einsmith.frontends.formula import Formula
from einsmith.frontends.problem import check_sizes, make_problem
from einsmith.ir.dtypes import FLOAT32
from einsmith.mapper.layers import LayerList, NetworkLayer
from einsmith.mapper.redundancy import without_copies
from einsmith.mapper.timeloop import problem_only
from einsmith.mapper.timeloop.files import SUFFIXES, read_file
from einsmith.mapper.timeloop.problems import read_timeloop_problem
from einsmith.models.graph import Contraction, Opaque, walk

_BERT_SIZES = ("embedding", "sequence", "heads", "feed_forward")
_BERTS = {"bert_base": (768, 1024, 12, 3072), "bert_large": (1024, 4096, 16, 4096)}
# Fusion needs to know what lies between the products.
_ENCODER = """
    K[h,d,j] = sum(wk[h,d,e] * x[e,j])
    V[h,d,j] = sum(wv[h,d,e] * x[e,j])
    Q[h,d,i] = sum(wq[h,d,e] * x[e,i])
    KTQ[h,j,i] = sum(K[h,d,j] * Q[h,d,i])
    total[h,i] = logsumexp(KTQ[h,j,i])
    VScores[h,d,i] = sum(V[h,d,j] * exp(KTQ[h,j,i] - total[h,i]))
    Out[e,i] = sum(wo[e,h,d] * VScores[h,d,i]) + x[e,i]
    mean[i] = sum(Out[e,i])
    normal[e,i] = Out[e,i] - mean[i]
    FF1[f,i] = sum(w1[f,e] * normal[e,i])
    FF2[e,i] = sum(w2[e,f] * gelu(FF1[f,i])) + normal[e,i]
"""
_NETWORKS = ("vgg16", "resnet18")
_VARIANTS = ("vgg16:L3+", "resnet18:L10", "resnet18:L1+", "resnet18:L3+")
_INPUTS_SHOWN = 4
_MAX_FILES = 10_000
_KINDS = {"gemm": "gemm", "conv": "conv", "bconv": "conv", "tconv": "transposed-conv"}


def read_network(
    problem: Any, sizes: Any, which: str | None = None, is_fused: bool = False
) -> LayerList:
    if not isinstance(problem, str | Path):
        raise TypeError(f"the problem must be text or a path, not {type(problem).__name__}")
    check_sizes(sizes)
    text, suffix = str(problem), Path(problem).suffix.lower()
    key = "" if isfile(text) else _plain(text)
    if suffix in (".tflite", ".pt", ".pth", ".pb", ".h5", ".keras", ".safetensors"):
        raise ValueError(f"{text}: `map` reads a model as ONNX; export it so")
    hides_folder = isdir(text) and isinstance(problem, str) and _is_shipped(key)
    if isdir(text) and not hides_folder:
        network = _from_folder(Path(text), sizes)
    elif suffix == ".onnx":
        network = _from_onnx(Path(text), sizes)
    elif suffix in (*SUFFIXES, ".json"):
        network = _from_document(Path(text), sizes)
    elif key in ("bert", *_BERTS):
        network = _bert(key, sizes, is_fused)
    elif key and text.lower().partition(":")[0] in _NETWORKS:
        network = _from_list(text, key, sizes)
    elif not sizes and key not in _named() and (logged := driver_cases(text)):
        cases = with_each_pass(logged, which)
        network = LayerList(" ".join(text.split()), is_list=len(cases) > 1).add_cases(cases)
        which = None if all(presets.command_of(x.problem) for x in cases) else which
    elif suffix in (".csv", ".tsv") or key in _NETWORKS or key in _named():
        network = _from_list(text, key, sizes)
    else:
        is_name = not presets.is_file(text) and not presets.is_driver_line(text) and "[" not in text
        if not sizes and is_name and key not in _KINDS:
            _check_is_not_a_mistyped_name(text)
        parsed = presets.problem_in(text, sizes, which)
        network = LayerList(
            parsed.text.strip() if isinstance(parsed, Formula) else text, is_list=False
        )
        network.add_problem("", parsed)
        which = None
    if which not in (None, "forward"):
        raise ValueError(f"--pass is for the presets {', '.join(presets.PRESETS)}")
    if hides_folder and any(map(_may_be_a_layer, Path(text).iterdir())):
        network.note(f"This is the shipped {text}. For the folder of that name, write ./{text}")
    if not network.layers:
        kinds = ", ".join(dict.fromkeys(x["operator"] for x in network.skipped))
        raise ValueError(
            f"{text:.200} has no product to map" + f", only: {kinds:.400}" * bool(kinds)
        )
    return network


def _plain(name: str) -> str:
    return name.strip().lower().translate(str.maketrans("-:/", "___"))


@cache
def _named() -> dict[str, Case]:
    cases = [*published("gemms"), *published("convs")]
    for name in _NETWORKS:
        layers = (*published(f"{name}_whole"), *published(name))
        cases += [Case(f"{name}:{x.name}", x.problem) for x in layers]
    named = {_plain(case.name): case for case in cases}
    return named | {x.replace("bert_large", "bert"): case for x, case in named.items()}


def _is_shipped(key: str) -> bool:
    return key in ("bert", *_BERTS, *_NETWORKS, *map(_plain, presets.PRESETS)) or key in _named()


def _check_is_not_a_mistyped_name(text: str) -> None:
    if "," not in text and "->" not in text and _plain(text) != "transposed_conv":
        layers = (x.name for x in _named().values())
        names = (*presets.PRESETS, "bert", *_BERTS, *_NETWORKS, *layers)
        raise ValueError(unknown("workload", text, names))


def _from_list(text: str, key: str, sizes: Mapping[str, int]) -> LayerList:
    if sizes:
        raise ValueError(f"{text} has sizes of its own, so it takes none")
    if key in _NETWORKS:
        return LayerList(key).add_cases(published(f"{key}_whole"))
    if key not in _named():
        if key and ":" in text and key.startswith(_NETWORKS):
            _check_is_not_a_mistyped_name(text)
        return LayerList(text).add_cases(read_cases(Path(text)))
    case = _named()[key]
    network = LayerList(case.name, is_list=False).add_cases([case])
    if case.name in _VARIANTS:
        network.note("This is one of FactorFlow's layers, and the network has none like it.")
    return network


def _bert(name: str, given: Mapping[str, int], is_fused: bool) -> LayerList:
    sizes = dict(zip(_BERT_SIZES, _BERTS.get(name, _BERTS["bert_base"]), strict=True))
    spelled = {_plain(key).replace("feedforward", "feed_forward"): n for key, n in given.items()}
    for key, size in spelled.items():
        check_known("", f"size of {name} named", key, sizes)
        sizes[key] = whole_number(key, size, 1)
    embedding, sequence, heads, hidden = sizes.values()
    if "embedding" in spelled and "feed_forward" not in spelled:
        hidden = sizes["feed_forward"] = 4 * embedding
    if embedding % heads:
        raise ValueError(f"heads={heads} does not divide embedding={embedding}")
    network = LayerList(" ".join([name, *(f"{key}={size}" for key, size in sizes.items())]))
    network.note("This is one encoder block.")
    if is_fused:
        extents = {"e": embedding, "i": sequence, "j": sequence}
        extents |= {"h": heads, "d": embedding // heads, "f": hidden}
        network.is_list = False
        network.add_problem("", presets.problem_in(_ENCODER, extents, None))
        return network
    for layer, m, k, count in (
        ("KQV", 3 * embedding, embedding, 1),
        ("KTQ", sequence, embedding // heads, heads),
        ("VScores", embedding // heads, sequence, heads),
        ("Out", embedding, embedding, 1),
        ("FF1", hidden, embedding, 1),
        ("FF2", embedding, hidden, 1),
    ):
        workload = make_problem("mk,kn->mn", {"m": m, "k": k, "n": sequence}).workload(FLOAT32)
        network.add(NetworkLayer(layer, workload.program.statements[0], workload.sizes, count))
    return network


def _from_onnx(path: Path, sizes: Mapping[str, int]) -> LayerList:
    from einsmith.models.onnx import read_onnx

    network, notes = LayerList(str(path)), list[str]()
    graph = network.source = read_onnx(path, sizes, notes)
    shapes = [f"{x.name}{list(x.shape)}" for x in graph.inputs[:_INPUTS_SHOWN]]
    network.note(
        f"The model takes {', '.join(shapes)}{', and more' * bool(graph.inputs[_INPUTS_SHOWN:])}."
    )
    for node, count in walk(graph):
        operator = node.operator
        if isinstance(operator, Contraction) and operator.multiply_adds and count:
            network.add(replace(_layer_of(node.name, operator, count), origin=node))
        elif not node.bodies:
            known = operator if isinstance(operator, Opaque) else Opaque(type(operator).__name__)
            network.skipped.append(
                {"name": node.name, "operator": known.kind, "reason": known.reason}
            )
    network.notes += notes
    return network


def _layer_of(name: str, product: Contraction, count: int) -> NetworkLayer:
    written = NetworkLayer(name, product.statement, product.sizes, count)
    statement, sizes = without_copies(product)
    layer = replace(written, statement=statement, sizes=sizes)
    if len(statement.factors) > 2:
        return layer
    is_same = statement == written.statement
    masked = replace(layer, mask=product.mask, masked_indices=product.masked_indices)
    return replace(masked, as_written=None if is_same else written)


def _from_document(path: Path, sizes: Mapping[str, int]) -> LayerList:
    """Reads Timeloop's problem; or `{kind: conv, shape: {...}}`, or several of those by name."""
    document = read_file(path)
    try:
        if not isinstance(document, dict):
            raise ValueError("it must have Timeloop's `problem`, or a `kind` and a `shape`")
        if _has_problem(document):
            return _from_timeloop(str(path), document, sizes)
        entries = {path.stem: document} if "kind" in document else document
        network = LayerList(str(path), is_list=len(entries) > 1)
        return network.add_cases(_case(str(name), entry, sizes) for name, entry in entries.items())
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def _case(name: str, entry: Any, sizes: Mapping[str, int]) -> Case:
    if not isinstance(entry, dict) or entry.keys() != {"kind", "shape"}:
        raise ValueError(
            f"{name:.80} is neither Timeloop's `problem` nor has just a `kind` and a `shape`"
        )
    if (kind := str(entry["kind"]).lower()) not in (*_KINDS, *presets.PRESETS):
        raise ValueError(f"{name}: {unknown('kind', kind, _KINDS)}")
    check_sizes(entry["shape"])
    given = (*entry["shape"].items(), *sizes.items())
    shape = {str(key).lower(): whole_number(f"{name}: {key}", size, 0) for key, size in given}
    return Case(name, presets.read_problem(_KINDS.get(kind, kind), shape))


def _from_timeloop(name: str, document: dict[str, Any], given: Mapping[str, int]) -> LayerList:
    network = LayerList(name, is_list=False, context=document)
    workload = read_timeloop_problem(document, network.notes)
    sizes, spellings = dict(workload.sizes), {index.lower(): index for index in workload.sizes}
    for index, size in given.items():
        if index.lower() not in spellings:
            raise ValueError(unknown("dimension", index, sizes))
        sizes[spellings[index.lower()]] = whole_number(index, size, 1)
    (statement,) = workload.program.statements
    weights = statement.factors[1].tensor
    network.add(NetworkLayer(Path(name).stem, statement, sizes, weights=weights))
    return network


def _has_problem(document: Any) -> bool:
    return isinstance(document, dict) and any(str(key).lower() == "problem" for key in document)


def _may_be_a_layer(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()


def _counting_order(path: Path) -> list[int | str]:
    """Returns a key under which layer2 comes before layer10."""
    parts = re.split(r"([0-9]+)", path.name.lower())
    return [int(x) if at % 2 else x for at, x in enumerate(parts)]


def _from_folder(folder: Path, sizes: Mapping[str, int]) -> LayerList:
    """Reads each of Timeloop's problems in a folder as one layer of a network."""
    try:
        entries = sorted(folder.iterdir(), key=_counting_order)
    except OSError as error:
        raise ValueError(f"cannot read {folder}: {error.strerror}") from None
    if len(paths := list(filter(_may_be_a_layer, entries))) > _MAX_FILES:
        raise ValueError(f"{folder} has over {_MAX_FILES:,} layers, which is the limit")
    network, contexts = LayerList(str(folder)), {}
    for path in paths:
        if not _has_problem(document := read_file(path)):
            network.skipped.append(
                {"name": path.name, "operator": "file", "reason": "it has no `problem`"}
            )
            continue
        with errors_in(path):
            own = _from_timeloop(str(path), document, sizes)
        network.layers += own.layers
        for note in own.notes:
            network.note(note)
        # Constraints name data spaces and dimensions, and so need a problem of the same shape.
        for x in own.layers:
            accesses = (*x.statement.factors, x.statement.output)
            contexts[tuple((y.tensor, frozenset(y.indices)) for y in accesses)] = document
    inner = ", ".join(x.name for x in entries if x.is_dir() and not x.name.startswith("."))
    if not network.layers:
        advice = f"; name one of the folders in it: {inner:.400}" * bool(inner)
        raise ValueError(f"{folder} has no file with Timeloop's `problem`{advice}")
    if inner:
        network.note(f"The folders in it are not read: {inner:.400}.")
    if len(contexts) == 1:
        network.context = problem_only(*contexts.values())
    return network
