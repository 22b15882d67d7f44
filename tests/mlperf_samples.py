"""Rows for the MLPerf Tiny models, from the samples that are kept beside them."""

import numpy as np

# TFLite Micro's bytes of activations for the int8 models, input and output included.
TFLITE_MICRO_ACTIVATIONS = {"kws": 16_000, "resnet8": 49_152, "anomaly": 768, "vww": 73_728}


def samples(folder, name):
    """Rows to calibrate on, other rows to score, and their labels if there are any."""
    if name == "kws":
        stored = np.load(folder / "kws_samples.npz")
        rows = (stored["x_int8"].astype(float) - stored["zero_point"]) * stored["scale"]
        return rows[:200], rows[200:], stored["label"][200:]
    if name == "anomaly":
        rows = np.load(folder / "anomaly_sample.npy")
        return rows[::2], rows[1::2], None
    stored = np.load(folder / "resnet8_samples.npz")
    images = stored["x"].transpose(0, 3, 1, 2)
    if name == "resnet8":
        return images[:20], images[20:], stored["label"][20:]
    enlarged = images.repeat(3, axis=2).repeat(3, axis=3) / 255  # vww has no samples of its own.
    return enlarged[:20], enlarged[20:], None
