"""Trains a classifier of handwritten digits, and runs it as integer C on a simulated Cortex-M0.

    pip install 'einsmith[cc,onnx]' scikit-learn skl2onnx unicorn
    python examples/digits_on_a_chip.py [FOLDER]

The ONNX model and its C are left in FOLDER, which is `digits` by default. The data is the copy that
scikit-learn ships of Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, 1998).
"""

import sys
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import einsmith as es
from einsmith.micro.chips import CHIPS
from einsmith.toolchain.cross import cross_compilers

# The tests' simulator stands in for your board, so this runs from a checkout. It is not public API.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from simulators import lacking, on_core

TARGET, SIMULATED_ROWS = "cortex-m0", 20


def main(folder):
    if remedy := lacking(TARGET):
        sys.exit(f"the simulator is missing: {remedy}")

    pixels, digits = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(pixels.astype(np.float32), digits, random_state=0)
    perceptron = MLPClassifier((32,), learning_rate_init=0.01, tol=1e-3, random_state=0)
    trained = make_pipeline(MinMaxScaler(), perceptron).fit(x, y)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "digits.onnx").write_bytes(to_onnx(trained, x[:1]).SerializeToString())

    model = es.quantize(
        folder / "digits.onnx", calibrate=x, test=(test_x, test_y), bits=8, target=TARGET
    )
    model.export(folder)
    print(model)

    # What firmware does with MODEL_INPUT_SCALE and MODEL_INPUT_ZERO_POINT.
    given = model.report["input"]
    levels = np.rint(test_x[:SIMULATED_ROWS] / given["scale"]) + given["zero_point"]
    inputs = levels.clip(-128, 127).astype(np.int8)
    expected = model.run(inputs)
    compiler = cross_compilers(CHIPS[TARGET].gcc, CHIPS[TARGET].zig)[0]
    chip = on_core(TARGET, folder, inputs, expected[0], compiler)

    print(f"\nOn a simulated Cortex-M0, in {chip.instructions:,} instructions each:")
    print("written", *test_y[:SIMULATED_ROWS])
    print("read   ", *chip.outputs[:, 0])
    if not np.array_equal(chip.outputs, expected):
        sys.exit("the chip's answers differ from the NumPy reference's")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "digits"))
