"""Compares trees with emlearn's, in flash and in instructions on a simulated Cortex-M4.

    python benchmarks/trees.py [SEED]

It needs emlearn and arm-none-eabi-gcc. Each model is trained on half the rows, and runs on the
others. Both sides get the same features: whole numbers of 16 bits, which emlearn needs by default.
"""

import sys
import tempfile
from pathlib import Path

import emlearn
import numpy as np
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, tree
from sklearn.base import is_classifier

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from firmware import levels_of, type_of
from simulators import on_core

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

# emlearn adds up some votes in floating point, so it gets the floating-point unit.
FLAGS = ("-mfloat-abi=softfp", "-mfpu=fpv4-sp-d16", "-w", f"-I{emlearn.includedir}")
COMPILER = cross_compilers((*CHIPS["cortex-m4"].gcc, *FLAGS), ())[0]
ENTRY = """
void model_run(const int16_t *input, {type} *output) {{ *output = peer_predict(input, {size}); }}
"""
MODELS = {
    "tree": ("digits", tree.DecisionTreeClassifier()),
    "small tree": ("wine", tree.DecisionTreeClassifier()),
    "forest of 10": ("wine", ensemble.RandomForestClassifier(10)),
    "forest of 30": ("digits", ensemble.RandomForestClassifier(30)),
    "forest of 50": ("breast_cancer", ensemble.RandomForestClassifier(50)),
    "forest of 30, depth 6": ("digits", ensemble.RandomForestClassifier(30, max_depth=6)),
    "forest of 20, depth 3": ("breast_cancer", ensemble.RandomForestClassifier(20, max_depth=3)),
    "extra trees, 20": ("iris", ensemble.ExtraTreesClassifier(20)),
    "regression tree": ("diabetes", tree.DecisionTreeRegressor(max_depth=6)),
    "regression forest of 20": ("diabetes", ensemble.RandomForestRegressor(20, max_depth=6)),
}


def halves(name, seed):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = np.rint(x / np.maximum(abs(x).max(axis=0), 1e-9) * 30_000)
    order = np.random.default_rng(seed).permutation(len(x))
    return x[order[::2]].astype(np.float32), y[order[::2]], x[order[1::2]].astype(np.float32)


def figures(done, answers, expected):
    """Returns flash, mean instructions, and the share of rows with the model's answer."""
    same = np.mean(abs(answers.ravel() - expected) <= 1e-3 * expected.std())
    return f"{done.flash_bytes:,} B, {done.instructions:,}, {same:.1%}"


def ours(fitted, x, rows, folder):
    (path := folder / "model.onnx").write_bytes(to_onnx(fitted, x[:1]).SerializeToString())
    flash = None
    for _ in "branches", "tables":
        try:
            model = es.quantize(path, calibrate=x, target="cortex-m4", flash=flash)
        except ValueError:
            yield "no smaller"
            continue
        model.export(folder)
        flash, like = model.report["flash_bytes"] - 1, np.zeros(1, type_of(model, "output"))
        done = on_core("cortex-m4", folder, levels_of(model, rows), like, COMPILER)
        assert np.array_equal(done.outputs, model.run(levels_of(model, rows)))
        yield figures(done, model(rows), fitted.predict(rows))


def theirs(fitted, rows, folder):
    like = np.zeros(1, np.int32 if is_classifier(fitted) else np.float32)
    entry = ENTRY.format(type="int32_t" if is_classifier(fitted) else "float", size=rows.shape[1])
    # Only votes of 8 bits follow the model where its leaves are mixed.
    bits = 8 if is_classifier(fitted) and fitted.max_depth else None
    for method in "inline", "loadable":
        peer = emlearn.convert(fitted, method=method, leaf_bits=bits)
        (folder / "model.c").write_text(peer.save(name="peer") + entry)
        (folder / "model.h").touch()
        done = on_core("cortex-m4", folder, rows.astype(np.int16), like, COMPILER)
        yield figures(done, done.outputs, fitted.predict(rows))


def main(seed=0):
    print("| Model | Data | Branches | Tables | emlearn inline | emlearn loadable |")
    print(f"{'|---' * 6}|")
    for name, (data, estimator) in MODELS.items():
        x, y, rows = halves(data, int(seed))
        fitted = estimator.set_params(random_state=int(seed)).fit(x, y)
        with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
            cells = [name, data, *ours(fitted, x, rows, Path(a)), *theirs(fitted, rows, Path(b))]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
