"""scikit-learn's trees and support vector machines give the answers that ONNX Runtime does."""

import warnings

import numpy as np
import pytest
from firmware import hostile_inputs, levels_of, on_chip, on_host

import einsmith as es
from einsmith.micro.trees import compiling

skl2onnx = pytest.importorskip("skl2onnx")
pytest.importorskip("onnxruntime")

import onnx  # noqa: E402
from onnx_models import in_runtime  # noqa: E402
from sklearn import datasets, ensemble, svm, tree  # noqa: E402
from sklearn import preprocessing as scalers  # noqa: E402
from sklearn.compose import ColumnTransformer  # noqa: E402
from sklearn.decomposition import PCA  # noqa: E402
from sklearn.impute import SimpleImputer  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402

Forest, Boosting = ensemble.RandomForestClassifier, ensemble.GradientBoostingClassifier


def data(name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))[:600]
    return x[order], y[order]


def exported(folder, x, y, *steps, dtype="float32"):
    """Fits on the even rows, and returns the file and the pipeline."""
    fitted = make_pipeline(*steps)
    fitted.set_params(**{x: 0 for x in fitted.get_params() if x.endswith("random_state")})
    with warnings.catch_warnings(action="ignore"):
        fitted.fit(x[::2].astype(dtype), y[::2])
        model = skl2onnx.to_onnx(
            fitted, x[:1].astype(dtype), target_opset={"ai.onnx.ml": 3, "": 20}
        )
    (path := folder / "m.onnx").write_bytes(model.SerializeToString())
    return path, fitted


def check_c(model, folder, rows, target=None):
    model.export(folder := folder / "c")
    inputs = np.vstack([levels_of(model, rows), hostile_inputs(model, np.random.default_rng(0), 5)])
    found = (
        on_chip(model, folder, inputs, target).outputs if target else on_host(model, folder, inputs)
    )
    np.testing.assert_array_equal(found, model.run(inputs))


def columns():
    parts = [("a", scalers.RobustScaler(), [9, 0, 3]), ("b", "passthrough", [6, 12])]
    return ColumnTransformer(parts)


def cases(quick, named):
    slow = pytest.mark.slow
    return [
        pytest.param(*x, id=name, marks=[] if name in quick else slow) for name, x in named.items()
    ]


CLASSIFIERS = {
    "tree": ("digits", lambda: [tree.DecisionTreeClassifier()]),
    "binary tree": ("breast_cancer", lambda: [tree.DecisionTreeClassifier(max_depth=3)]),
    "forest": ("digits", lambda: [scalers.StandardScaler(), Forest(24)]),
    "shallow forest": ("digits", lambda: [Forest(30, max_depth=5)]),
    "decimal forest": ("iris", lambda: [scalers.MinMaxScaler(clip=True), Forest(10)]),
    "binary forest": ("breast_cancer", lambda: [SimpleImputer(), Forest(20)]),
    "columns": ("wine", lambda: [columns(), ensemble.ExtraTreesClassifier(12)]),
    "boosting": ("wine", lambda: [scalers.MaxAbsScaler(), Boosting(n_estimators=20)]),
    "binary boosting": ("breast_cancer", lambda: [Boosting(n_estimators=40)]),
    "histograms": ("wine", lambda: [ensemble.HistGradientBoostingClassifier(max_iter=15)]),
    "adaboost": ("wine", lambda: [ensemble.AdaBoostClassifier(n_estimators=15)]),
    "binary adaboost": ("breast_cancer", lambda: [ensemble.AdaBoostClassifier(n_estimators=15)]),
    "bagging": ("iris", lambda: [ensemble.BaggingClassifier(max_features=0.8)]),
}


@pytest.mark.parametrize(("name", "steps"), cases(("columns",), CLASSIFIERS))
def test_classifiers_keep_every_label(name, steps, tmp_path):
    (x, y), dtype = data(name), "float64" if name == "iris" else "float32"
    path, fitted = exported(tmp_path, x, 7 * y - 3, *steps(), dtype=dtype)
    model = es.quantize(path, calibrate=x[::2], test=(x, 7 * y - 3), target="cortex-m0")
    # The file's scalers round otherwise than scikit-learn's, and ONNX Runtime parts tied votes.
    is_scaled = "scaler" in "".join(fitted.named_steps)
    expected = in_runtime(path, x)[:, 0] if is_scaled else fitted.predict(x.astype(dtype))
    np.testing.assert_array_equal(model(x), expected)
    assert model.report["accuracy"]["agreement"] == 100
    check_c(model, tmp_path, x)


REGRESSORS = {
    "tree": (1, lambda: tree.DecisionTreeRegressor(max_depth=6)),
    "forest": (1, lambda: ensemble.RandomForestRegressor(10, max_depth=5)),
    "several outputs": ([1, -0.01, 30], lambda: ensemble.ExtraTreesRegressor(6, max_depth=4)),
    "boosting": (1, lambda: ensemble.GradientBoostingRegressor(n_estimators=30)),
    "histograms": (1, lambda: ensemble.HistGradientBoostingRegressor(max_iter=20)),
    "bagging": (1, lambda: ensemble.BaggingRegressor(n_estimators=4)),
}


@pytest.mark.parametrize(("units", "make"), cases(("several outputs",), REGRESSORS))
def test_regressors(units, make, tmp_path):
    x, y = data("diabetes")
    path, _ = exported(
        tmp_path, x, np.multiply.outer(y + 1000, units), scalers.StandardScaler(), make()
    )
    model, expected = es.quantize(path, calibrate=x), in_runtime(path, x)
    assert (abs(model(x) - expected) < 0.005 * expected.std(axis=0)).all()
    check_c(model, tmp_path, x)


@pytest.mark.parametrize(("name", "steps"), cases(("boosting",), CLASSIFIERS))
def test_a_limit_on_flash_puts_the_trees_in_tables(name, steps, tmp_path):
    x, y = data(name)
    path, _ = exported(tmp_path, x, y, *steps())
    usual = es.quantize(path, calibrate=x, target="cortex-m4")
    if not usual.report["flash_measured_by"] or usual.report["flash_bytes"] < 2000:
        pytest.skip("there is no compiler for the chip, or little to save")
    model = es.quantize(
        path, calibrate=x, target="cortex-m4", flash=usual.report["flash_bytes"] - 1
    )
    np.testing.assert_array_equal(model(x), usual(x))
    check_c(model, tmp_path, x, "cortex-m4")


GAPPED = {
    "histograms": (1, lambda: [ensemble.HistGradientBoostingClassifier(max_iter=6)]),
    "wide": (1e6, lambda: [ensemble.HistGradientBoostingClassifier(max_iter=6)]),
    "imputer": (1, lambda: [SimpleImputer(), scalers.StandardScaler(), Forest(5)]),
    "tree": (1, lambda: [SimpleImputer(), tree.DecisionTreeClassifier()]),
}


@pytest.mark.parametrize(("unit", "steps"), cases(("histograms",), GAPPED))
def test_missing_values_go_where_the_model_sends_them(unit, steps, monkeypatch, tmp_path):
    (x, y), rng = data("breast_cancer"), np.random.default_rng(0)
    x[:, 23] *= unit
    x[rng.random(x.shape) < 0.15] = np.nan
    x[(y == 0) & (rng.random(len(y)) < 0.6), 1] = np.nan  # Here a gap itself tells the class.
    path, fitted = exported(tmp_path, x, y, *steps())
    lines = (",".join(map(str, row)).replace("nan", "") for row in np.c_[y, x])
    (rows := tmp_path / "rows.csv").write_text("\n".join(lines))
    for most_branches in 10**6, 0:
        monkeypatch.setattr(compiling, "_MOST_BRANCHES", most_branches)
        model = es.quantize(path, calibrate=rows)
        assert np.mean(model(x) == fitted.predict(np.float32(x))) > 0.995
        inputs = levels_of(model, np.nan_to_num(x))
        inputs[np.isnan(x)] = np.iinfo(inputs.dtype).min
        model.export(tmp_path)
        found = on_host(model, tmp_path, inputs, flags=[])
        np.testing.assert_array_equal(found, in_runtime(path, x))
        np.testing.assert_array_equal(found, model.run(inputs))
    with pytest.raises(ValueError, match="row 1 has no label"):
        es.quantize(path, calibrate=np.c_[y * np.nan, x], label=1)


def test_missing_values_are_refused_where_the_file_has_lost_their_way(tmp_path):
    x, y = data("iris")
    x[4, 2] = np.nan
    path, _ = exported(tmp_path, x, y, tree.DecisionTreeClassifier())
    with pytest.raises(ValueError, match=r"row 5 lacks input 3, .* SimpleImputer"):
        es.quantize(path, calibrate=x)


@pytest.mark.slow
@pytest.mark.parametrize("trees", [5, 25])
def test_on_an_avr(trees, tmp_path):
    x, y = data("digits")
    path, fitted = exported(tmp_path, x, y, Forest(trees, max_depth=8))
    model = es.quantize(path, calibrate=x, bits=8, target="avr", in_place=True)
    assert ("children" in model.source) == (trees > 5)
    shares = fitted.predict_proba(x)  # Its own rounding parts votes that tie.
    np.testing.assert_array_equal(model(x), shares.round(9).argmax(axis=1))
    check_c(model, tmp_path, x[:20], "avr")


def test_whole_numbers_go_in_as_they_are_and_scores_are_probabilities(tmp_path):
    x, y = data("digits")
    path, fitted = exported(tmp_path, x, y % 3, Forest(3, max_depth=3))
    model = es.quantize(path, calibrate=x, bits=8, scores=True)
    assert [model.report["input"][x] for x in ("type", "scale", "zero_point")] == ["int8_t", 1, 0]
    np.testing.assert_allclose(model(x), fitted.predict_proba(x), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("units", "bits"), [(1, 16), (1e-3, 32), (1e-9, 64)])
def test_the_input_is_as_wide_as_its_finest_feature_needs(units, bits, tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    y, x = (x[:, 0] * x[:, 1] > 0).astype(int), x * [1e4, 1e4 * units]
    path, fitted = exported(tmp_path, x[:200], y[:200], Forest(5))
    model = es.quantize(path, calibrate=x[:200:2])
    assert model.report["input"]["type"] == f"int{bits}_t"
    assert np.mean(model(x) != fitted.predict(x)) <= 0.001 * (bits == 16)
    check_c(model, tmp_path, x)


def test_text_labels_and_a_tree_of_one_leaf(tmp_path):
    x, y = data("iris")
    names = np.array(["rose", "lily", "aster"])[y]
    path, fitted = exported(tmp_path, x, names, tree.DecisionTreeClassifier(min_samples_split=999))
    model = es.quantize(path, calibrate=(x, names))
    np.testing.assert_array_equal(fitted.classes_[model(x)], fitted.predict(x))
    assert "0 for 'aster'" in model.report["notes"][0]


def test_refusals_name_the_node(tmp_path):
    x, y = data("iris")
    path, _ = exported(tmp_path, x, y, PCA(2), Forest(2))
    with pytest.raises(ValueError, match=r"MatMul.*may only choose and scale its features"):
        es.quantize(path, calibrate=x)
    model = onnx.load(exported(tmp_path, x, y, Forest(2))[0])
    (links,) = (x for x in model.graph.node[0].attribute if x.name == "nodes_falsenodeids")
    links.ints[0] = 0
    onnx.save(model, path)
    with pytest.raises(ValueError, match="two parents"):
        es.quantize(path, calibrate=x)


MACHINES = {
    "rbf": ("wine", lambda: [scalers.StandardScaler(), svm.SVC()]),
    "raw rbf": ("breast_cancer", lambda: [svm.SVC(C=100)]),
    "ten classes": ("digits", lambda: [svm.SVC(gamma=0.001)]),
    "probabilities": ("iris", lambda: [svm.SVC(probability=True)]),
    "poly": ("breast_cancer", lambda: [scalers.MinMaxScaler(), svm.SVC(kernel="poly", coef0=1)]),
    "sigmoid": ("wine", lambda: [scalers.StandardScaler(), svm.NuSVC(kernel="sigmoid")]),
    "linear": ("iris", lambda: [svm.SVC(kernel="linear")]),
    "outliers": ("wine", lambda: [scalers.StandardScaler(), svm.OneClassSVM(nu=0.2)]),
    "regressor": ("diabetes", lambda: [scalers.StandardScaler(), svm.SVR(C=100)]),
}


@pytest.mark.parametrize(("name", "steps"), cases(("rbf",), MACHINES))
def test_support_vector_machines(name, steps, tmp_path):
    x, y = data(name)
    path, fitted = exported(tmp_path, x, y, *steps())
    model, expected = es.quantize(path, calibrate=x[::2]), fitted.predict(x[1::2])
    if name == "diabetes":
        assert abs(model(x[1::2])[:, 0] - expected).max() < 0.02 * expected.std()
    else:
        np.testing.assert_array_equal(model(x[1::2]), expected)
    assert not [x for x in model.report["notes"] if not x.startswith("widened")]
