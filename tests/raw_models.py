"""Seeded scikit-learn pipelines and small PyTorch models, on raw features of unlike ranges."""

import warnings

import numpy as np
import torch
from skl2onnx import to_onnx
from sklearn import (
    cluster,
    cross_decomposition,
    decomposition,
    discriminant_analysis,
    feature_selection,
    linear_model,
    naive_bayes,
    neural_network,
    preprocessing,
)
from sklearn.pipeline import make_pipeline
from torch import nn

ROWS = 600  # The first half trains and calibrates.


def raw_features(rng, width):
    """Returns features, the standard ones beneath them, classes, and answers in unlike units."""
    classes = rng.integers(rng.integers(2, 5), size=ROWS)
    latent = rng.normal(size=(ROWS, 3)) + 1.5 * rng.normal(size=(4, 3))[classes]
    plain = latent @ rng.normal(size=(3, width)) + rng.normal(size=(ROWS, width)) * 0.5
    plain = (plain - plain.mean(axis=0)) / plain.std(axis=0)
    skewed = np.where(rng.random(width) < 0.2, np.exp(plain / 2), plain)
    offsets = 10 ** rng.uniform(0, 3, width) * rng.choice([0, 1, 1, -1], width)
    features = (skewed + offsets) * 10 ** rng.uniform(-3, 3, width)
    count = rng.integers(1, 4)
    answers = latent[:, :count] + rng.choice([0, 5, 1000], count)
    return features.astype("f"), plain, classes, answers * 10 ** rng.uniform(-2, 3, count)


def _best_four():
    return feature_selection.SelectKBest(k=4)


PREPARATIONS = {
    "nothing": lambda: [],
    "standard": lambda: [preprocessing.StandardScaler()],
    "min-max": lambda: [preprocessing.MinMaxScaler()],
    "robust": lambda: [preprocessing.RobustScaler()],
    "max-abs": lambda: [preprocessing.MaxAbsScaler()],
    "select": lambda: [_best_four(), preprocessing.StandardScaler()],
    "pca first": lambda: [decomposition.PCA(4), preprocessing.StandardScaler()],
    "whiten": lambda: [decomposition.PCA(4, whiten=True)],
    "pca": lambda: [preprocessing.StandardScaler(), decomposition.PCA(4)],
    "unit rows": lambda: [preprocessing.Normalizer(), preprocessing.StandardScaler()],
    "l1 rows": lambda: [preprocessing.StandardScaler(), preprocessing.Normalizer("l1")],
    "binary": lambda: [preprocessing.StandardScaler(), preprocessing.Binarizer()],
    "squares": lambda: [
        _best_four(),
        preprocessing.PolynomialFeatures(2),
        preprocessing.StandardScaler(),
    ],
}
CLASSIFIERS = {
    "logistic": linear_model.LogisticRegression,
    "sgd": lambda: linear_model.SGDClassifier(random_state=0),
    "ridge classes": linear_model.RidgeClassifier,
    "lda": discriminant_analysis.LinearDiscriminantAnalysis,
    "bayes": naive_bayes.GaussianNB,
    "mlp classes": lambda: neural_network.MLPClassifier([12], max_iter=60, random_state=0),
    "k-means": lambda: cluster.KMeans(3, random_state=0),
}
REGRESSORS = {
    "least squares": linear_model.LinearRegression,
    "ridge": linear_model.Ridge,
    "pls": cross_decomposition.PLSRegression,
    "mlp": lambda: neural_network.MLPRegressor(
        hidden_layer_sizes=[12], activation="tanh", max_iter=60, random_state=0
    ),
}


def pipeline(seed, path):
    """Writes the model, and returns its name and all the rows."""
    rng = np.random.default_rng(seed)
    x, _, classes, answers = raw_features(rng, rng.integers(5, 16))
    first, last = rng.choice(list(PREPARATIONS)), rng.choice([*CLASSIFIERS, *REGRESSORS])
    steps = [*PREPARATIONS[first](), (CLASSIFIERS | REGRESSORS)[last]()]
    if last in CLASSIFIERS:
        y = classes
    else:
        y = answers[:, 0] if first in ("select", "squares") or last == "mlp" else answers
    with warnings.catch_warnings(action="ignore"):
        fitted = make_pipeline(*steps).fit(x[: ROWS // 2].astype(float), y[: ROWS // 2])
        path.write_bytes(to_onnx(fitted, x[:1]).SerializeToString())
    return f"{first}, {last}", x


class Formula(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def export(net, rows, path, dynamo=False):
    with warnings.catch_warnings(action="ignore"):
        example = torch.tensor(rows[:1], dtype=torch.float32)
        torch.onnx.export(net.eval(), (example,), path, dynamo=dynamo, verbose=False)
    return path


def _front(kind, x):
    """Returns what brings the features to like ranges, or fails to."""
    width, mean, deviation = x.shape[1], x.mean(0), x.std(0)
    if kind == "batch norm":
        norm = nn.BatchNorm1d(width, eps=1e-12)
        norm.running_mean, norm.running_var = mean, deviation**2
        return norm
    if kind == "folded":
        layer = nn.Linear(width, width)
        layer.weight.data /= deviation
        layer.bias.data -= layer.weight.data @ mean
        return layer
    if kind == "logarithm":
        low = x.min(0).values - 3 * deviation
        return Formula(lambda x: torch.log((x - low).abs() / deviation + 0.01))
    return Formula(lambda x: (x - mean) / deviation) if kind == "scaler" else nn.Identity()


def _body(kind, width, activation):
    """Returns layers that give 8 features."""
    if kind == "gru":
        return Formula(lambda x, gru: gru(x[..., None])[0][:, -1], nn.GRU(1, 8, batch_first=True))
    if kind == "conv":
        layers = [nn.Conv1d(1, 4, 3, padding=1), activation, nn.MaxPool1d(2), nn.Flatten()]
        return nn.Sequential(nn.Unflatten(1, (1, width)), *layers, nn.Linear(width // 2 * 4, 8))
    if kind == "attention":

        def attend(x, embed, mix):
            query, key, value = embed(x[:, None, :, None]).chunk(3, -1)
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            return mix(mixed.flatten(1))

        return Formula(attend, nn.Linear(1, 6), nn.Linear(2 * width, 8))
    norm = [nn.LayerNorm(12)] * (kind == "layer norm")
    return nn.Sequential(nn.Linear(width, 12), *norm, activation, nn.Linear(12, 8))


def _head(kind, rng):
    if kind == "units":
        gains = torch.tensor(10 ** rng.uniform(-3, 3, 3), dtype=torch.float32)
        offsets = gains * torch.tensor(rng.choice([0, 10, 1000], 3), dtype=torch.float32)
        return Formula(lambda x, layer: layer(x) * gains + offsets, nn.Linear(8, 3))
    functions = {
        "label": lambda y: y.argmax(1),
        "softmax": lambda y: y.softmax(1),
        "joined": lambda y: torch.cat([y[:, :2] * 300 + 320, y[:, 2:].sigmoid()], 1),
        "energy": lambda y: (y**2).mean(1),
    }
    return Formula(lambda x, layer: functions[kind](layer(x)), nn.Linear(8, 4))


def network(seed, path):
    """Writes the model, and returns its name and all the rows."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    x, *_ = raw_features(rng, width := int(rng.integers(5, 12)))
    front = rng.choice(["nothing", "scaler", "batch norm", "folded", "logarithm"])
    body = rng.choice(["mlp", "layer norm", "conv", "gru", "attention"])
    head = rng.choice(["label", "softmax", "units", "joined", "energy"])
    activation = rng.choice(["ReLU", "Tanh", "GELU", "SiLU", "ELU", "Softplus"])
    if front == "nothing":  # Untrained, it would be flat on larger ones.
        x = (x / abs(x).max(axis=0) * 10 ** rng.uniform(-2, 1, width)).astype("f")
    net = nn.Sequential(
        _front(front, torch.tensor(x[: ROWS // 2])),
        _body(body, width, getattr(nn, activation)()),
        _head(head, rng),
    )
    export(net, x, path)
    return f"{front}, {body}, {activation}, {head}", x
