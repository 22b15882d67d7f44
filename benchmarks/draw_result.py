"""Draws a saved result of `einsmith bench --json`, as `--plot` would have.

python benchmarks/draw_result.py result.json picture.png
"""

import argparse
import json
from pathlib import Path

from einsmith.bench.plot import save_plot

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("result", type=Path)
parser.add_argument("picture", type=Path)
given = parser.parse_args()
save_plot(json.loads(given.result.read_bytes()), given.picture)
