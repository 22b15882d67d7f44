"""Fills in an export's templates, and writes its files."""

import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from einsmith.export.code import as_comment, listed

PROJECT_FILE = "CMakeLists.txt"
PARTS = Path(__file__).with_name("c")  # the source that exports have beside their kernels


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals["listed"] = listed
    templates.filters["as_comment"] = as_comment
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.jinja").render(values)


def _check_owner(name: str, files: Mapping[str, str], folder: Path) -> None:
    """x_test.c is the self-test of the export x, and the source of the export x_test."""
    ending = next((x for x in ("_test.c", "_launch.hip") if name.endswith(x)), None)
    for owner in (name.removesuffix(ending), Path(name).stem) if ending else ():
        if f"{owner}.h" not in files and (folder / f"{owner}_targets.cmake").exists():
            raise ValueError(f"cannot write {folder / name}: it belongs to the export {owner!r}")


def write_files(files: Mapping[str, str], folder: Path) -> list[Path]:
    """Nothing in the folder changes until every file has been written beside it.

    A project file that is there already may be the user's own, and serves every export: it stays.
    """
    try:
        if folder.is_file():
            raise ValueError(f"cannot write to {folder}: it is a file, not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        for name in files:
            if (folder / name).is_dir():
                raise ValueError(f"cannot write {folder / name}: it is a folder")
            _check_owner(name, files, folder)
        names = [x for x in files if x != PROJECT_FILE or not (folder / x).exists()]
        with tempfile.TemporaryDirectory(prefix=".einsmith-", dir=folder) as drafts:
            for name in names:
                Path(drafts, name).write_text(files[name], encoding="utf-8")
            return [Path(drafts, name).replace(folder / name) for name in names]
    except OSError as error:
        raise ValueError(f"cannot write to {folder}: {error.strerror}") from None
