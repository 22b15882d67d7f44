"""Small classifiers, trained and exported by PyTorch and scikit-learn as their users would."""

import warnings

import numpy as np
import torch
from skl2onnx import to_onnx
from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import LinearSVC
from torch import nn
from torch.nn import functional


def halves(name="digits"):
    """Inputs and labels to train on, and others to test on."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x = x.astype(np.float32)
    return (x[::2], y[::2]), (x[1::2], y[1::2])


class Net(nn.Module):
    """`function` takes the input, and then the layers."""

    def __init__(self, shape, function, *layers):
        super().__init__()
        self.shape, self.function, self.layers = shape, function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function((x - 4.9) / 6.0, *self.layers)


def chain(shape, *layers):
    return Net(shape, lambda x, only: only(x), nn.Sequential(*layers))


def mlp():
    layers = [nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)]
    return chain((64,), *layers, nn.Linear(32, 24, bias=False), nn.Tanh(), nn.Linear(24, 10))


def cnn():
    def forward(x, first, second, head):
        x = second(functional.pad(first(x), (0, 1, 1, 0)))
        return functional.log_softmax(head(x.view(x.size(0), -1)), dim=1)

    first = [nn.Conv2d(1, 8, 3, padding="same"), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(8, 12, 2), nn.ReLU(), nn.BatchNorm2d(12), nn.AvgPool2d(2)]
    return Net((1, 8, 8), forward, nn.Sequential(*first), nn.Sequential(*second), nn.Linear(48, 10))


def mobile():
    def forward(x, stem, block, squeeze, head):
        x = stem(x)
        x = x + block(x)
        return head(x * squeeze(x))

    stem = [nn.Conv2d(1, 12, 3, padding=1), nn.BatchNorm2d(12), nn.Hardswish()]
    block = [nn.Conv2d(12, 24, 3, padding=1, groups=12), nn.BatchNorm2d(24), nn.ReLU6()]
    block += [nn.Conv2d(24, 12, 1), nn.BatchNorm2d(12)]
    squeeze = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(12, 12, 1), nn.Sigmoid()]
    head = [nn.MaxPool2d(3, 2, 1), nn.Conv2d(12, 24, 3), nn.BatchNorm2d(24), nn.SiLU()]
    head += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10), nn.Softmax(1)]
    return Net((1, 8, 8), forward, *(nn.Sequential(*x) for x in (stem, block, squeeze, head)))


def branches():
    def forward(x, near, far, pool, head):
        x = x.transpose(1, 2)
        x = functional.leaky_relu(torch.cat([near(x), far(x)], dim=1), 0.1)
        scores = head(pool(x).flatten(1))
        return scores.argmax(dim=1) if torch.onnx.is_in_onnx_export() else scores

    near, far = nn.Conv1d(8, 12, 3, padding=1), nn.Conv1d(8, 6, 3, padding=2, dilation=2)
    pool = nn.AvgPool1d(3, 2, 1, count_include_pad=False)
    return Net((8, 8), forward, near, far, pool, nn.Linear(72, 10))


def gru():
    def forward(x, cell, head):
        return head(cell(x)[0][:, -1])

    return Net((8, 8), forward, nn.GRU(8, 24, batch_first=True), nn.Linear(24, 10))


def lstm():
    def forward(x, embed, cell, head):
        return head(cell(embed(x))[1][0][-1])

    cell = nn.LSTM(12, 24, batch_first=True)
    return Net((8, 8), forward, nn.Linear(8, 12), cell, nn.Linear(24, 10))


def stacked():
    def forward(x, cell, head):
        return head(cell(x)[0].mean(dim=1))

    cell = nn.LSTM(8, 12, 2, batch_first=True, bidirectional=True)
    return Net((8, 8), forward, cell, nn.Linear(24, 10))


NETS = {x.__name__: x for x in (mlp, cnn, mobile, branches, gru, lstm, stacked)}


def trained(name, steps):
    torch.manual_seed(0)
    net, (x, y) = NETS[name](), map(torch.from_numpy, halves()[0])
    optimiser = torch.optim.Adam(net.parameters(), 0.02)
    for batch in torch.randint(len(x), (steps, 64)):
        scores = net(x[batch].view(-1, *net.shape))
        optimiser.zero_grad()
        functional.cross_entropy(scores.log() if name == "mobile" else scores, y[batch]).backward()
        optimiser.step()
    return net.eval()


def export_net(net, path, dynamo, open_batch=True):
    example = (torch.zeros(2 if open_batch and dynamo else 1, *net.shape),)
    options = {"dynamic_axes": {"x": {0: "batch"}}} if open_batch else {}
    if dynamo and open_batch:
        options = {"dynamic_shapes": ({0: "batch"},)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net, example, path, input_names=["x"], dynamo=bool(dynamo), verbose=False, **options
        )
    return path


def _perceptron():
    return MLPClassifier((24,), learning_rate_init=0.01, max_iter=40, random_state=0)


_ODD_LABELS = np.array([-7, 0, 3, 4, 10, 11, 50, 90, 300, 40000])
# The data, the steps, and what becomes of the labels.
PIPELINES = {
    "scaled mlp": ("digits", lambda: [StandardScaler(), _perceptron()], _ODD_LABELS.take),
    "binary mlp": ("digits", lambda: [MinMaxScaler(), _perceptron()], lambda y: y % 2 * 2 - 1),
    "pca logistic": ("digits", lambda: [PCA(20), LogisticRegression()], lambda y: y + 1),
    "binary logistic": ("digits", lambda: [LogisticRegression()], lambda y: (y > 4) * 5),
    "linear svm": ("digits", lambda: [LinearSVC()], _ODD_LABELS.take),
    "wine mlp": ("wine", lambda: [StandardScaler(), _perceptron()], lambda y: y),
    "cancer logistic": ("breast_cancer", lambda: [StandardScaler(), LogisticRegression()], abs),
}


def export_pipeline(steps, x, y, path):
    with warnings.catch_warnings(action="ignore"):
        fitted = (make_pipeline(*steps) if steps[1:] else steps[0]).fit(x, y)
        path.write_bytes(to_onnx(fitted, x[:1]).SerializeToString())
    return fitted
