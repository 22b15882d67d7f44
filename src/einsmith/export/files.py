"""Fills in an export's templates."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from einsmith.export.code import as_comment, listed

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
