"""Installs einsmith as a user would, outside the checkout, and runs each command's example.

python .ci/installed.py                  a wheel, with only the core dependencies
python .ci/installed.py --git            the last commit, from a git URL
python .ci/installed.py --oldest         every dependency at its lower bound, and some tests
python .ci/installed.py --python PATH    on another interpreter, and some tests
python .ci/installed.py --torch [2.8]    every PyTorch test, on that version or else the oldest
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
README = (ROOT / "README.md").read_text()
BAD_INPUT = 2

# What is added to an example that has the word, so that it takes seconds.
SHORTER = {"--quick": ("--only", "tccg01"), "tune": ("--seconds", "2")}

NEED_AN_EXTRA = {
    "einsmith map model.onnx --arch eyeriss": "onnx",
    "einsmith quantize model.onnx --calibrate examples/tilt.csv": "onnx",
    "einsmith quantize model.tflite": "tflite",
    "einsmith map gemm M=8 K=8 N=8 --plot plot.png": "plots",
    "einsmith explain gemm m=8 k=8 n=8 --plot plot.png": "plots",
    "einsmith tune gemm m=8 k=8 n=8 --target cuda": "cuda",
    "einsmith bench gemm m=8 k=8 n=8 --target cuda": "cuda",
}
TESTED_EXTRAS = ("dask", "onnx", "plots", "test", "tflite")
SAMPLED_TESTS = (
    *("cli", "contract", "dask", "einsum", "errors", "igemm", "map", "notation", "onnx"),
    *("paths", "plots", "profile", "seedot", "tflite", "threads", "timeloop", "types"),
)


class Environment:
    """A new virtual environment, with a kernel cache and a working folder of its own."""

    def __init__(self, folder: Path, python: str) -> None:
        self.folder = folder
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")} | {
            "PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}",
            "EINSMITH_CACHE_DIR": str(folder / "cache"),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        self.run(python, "-m", "venv", "--without-pip", "venv")
        self.pip = (python, "-m", "pip", "--python", "venv")

    def run(self, *command: str, status: int = 0) -> subprocess.CompletedProcess[str]:
        start = time.monotonic()
        done = subprocess.run(
            command, cwd=self.folder, env=self._variables, capture_output=True, text=True
        )
        print(f"{time.monotonic() - start:5.1f} s  {shlex.join(command):.120}", flush=True)
        if done.returncode != status:
            sys.exit(f"{done.stdout}{done.stderr}It exited with {done.returncode}, not {status}.")
        return done


def lower_bounds() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [x for name in TESTED_EXTRAS for x in project["optional-dependencies"][name]]
    return [x.replace(">=", "==") for x in project["dependencies"] + extras]


def oldest_torch() -> str:
    source = (ROOT / "src/einsmith/runtime/torch_state.py").read_text()
    return re.findall(r'^OLDEST = "(.*)"', source, re.MULTILINE)[0]


def check_files(environment: Environment) -> None:
    (package,) = environment.folder.glob("venv/lib/*/site-packages/einsmith")
    tracked = environment.run("git", "-C", str(ROOT / "src/einsmith"), "ls-files").stdout
    if missing := [name for name in tracked.splitlines() if not (package / name).is_file()]:
        sys.exit(f"The installed package lacks {', '.join(missing)}.")


def example_of(command: str) -> list[str]:
    """The README's, or else the first in the command's section of the manual."""
    section = (ROOT / "docs/command-line.md").read_text().partition(f"## `{command}`")[2]
    text = README + section.partition("\n## ")[0]
    if not (
        found := re.search(rf"(?:^|`)(?:einsmith|\./run) ({command}(?: [^`\n]+|$))", text, re.M)
    ):
        sys.exit(f"`einsmith {command}` has no example in README.md or docs/command-line.md.")
    words = shlex.split(found[1], comments=True)
    return ["einsmith", *words, *(x for word in words for x in SHORTER.get(word, ()))]


def check_examples(environment: Environment) -> None:
    listing = environment.run("einsmith", "--help").stdout.split("Commands:")[1]
    examples = [example_of(x) for x in re.findall(r"^  (\w+)", listing, re.MULTILINE)]
    (environment.folder / "readme.py").write_text(re.findall(r"```python(.*?)```", README, re.S)[0])
    for example in (["python", "readme.py"], *examples):
        done = environment.run(*example)
        if "Warning" in done.stderr:  # such as that no kernel can be built
            sys.exit(done.stderr)


def check_missing_extras(environment: Environment) -> None:
    for name in ("model.onnx", "model.tflite"):
        (environment.folder / name).touch()
    for line, extra in NEED_AN_EXTRA.items():
        message = environment.run(*shlex.split(line), status=BAD_INPUT).stderr
        if message.count("\n") != 1 or not re.search(rf"\[{extra}\]|`{extra}` extra", message):
            sys.exit(f"{message}That should be one line that names the {extra} extra.")


def run_tests(environment: Environment) -> None:
    files = [str(next(ROOT.glob(f"tests/**/test_{name}.py"))) for name in SAMPLED_TESTS]
    print(environment.run("pytest", "-q", "-p", "no:cacheprovider", *files).stdout)


def run_torch_tests(environment: Environment) -> None:
    folder = str(ROOT / "tests/pytorch")
    print(environment.run("pytest", "-q", "-p", "no:cacheprovider", "-m", "", folder).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--git", action="store_true")
    parser.add_argument("--oldest", action="store_true")
    parser.add_argument("--python", type=os.path.abspath)
    parser.add_argument("--torch", nargs="?", const=oldest_torch())
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder), options.python or sys.executable)
        shutil.copytree(ROOT / "examples", environment.folder / "examples")
        if options.git:
            # Older pips take no URL without a host.
            source = "git+" + ROOT.as_uri().replace("file://", "file://localhost", 1)
        else:
            environment.run(*environment.pip, "wheel", "--no-deps", str(ROOT))
            source = next(environment.folder.glob("*.whl")).as_uri()
        install = [*environment.pip, "install", "--no-compile", "--only-binary", ":all:"]
        if options.oldest:
            # Constraints name no extras, and install nothing by themselves.
            pins = (re.sub(r"\[.*\]", "", pin) for pin in lower_bounds())
            (environment.folder / "oldest.txt").write_text("\n".join(pins))
            install += ["--constraint", "oldest.txt"]
        if options.torch:
            # Inductor imports setuptools, which older PyTorchs do not ask for.
            packages = (f"einsmith[test] @ {source}", f"torch=={options.torch}.*", "setuptools")
            environment.run(*install, *packages)
            run_torch_tests(environment)
            return
        environment.run(*install, f"einsmith @ {source}")
        check_files(environment)
        check_examples(environment)
        check_missing_extras(environment)
        if options.oldest or options.python:
            environment.run(*install, f"einsmith[{','.join(TESTED_EXTRAS)}] @ {source}")
            run_tests(environment)


if __name__ == "__main__":
    main()
