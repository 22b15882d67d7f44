"""Fills in an export's templates."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from einsmith.export.code import as_comment, listed

PARTS = Path(__file__).with_name("c")  # Exports have this source beside their kernels.


@cache
def _templates(package: str) -> Environment:
    templates = Environment(
        loader=PackageLoader(package),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals["listed"] = listed
    templates.filters["as_comment"] = as_comment
    return templates


def render_in(package: str, template: str, /, **values: Any) -> str:
    """Fills in one of the files in a package's folder `templates`."""
    return _templates(package).get_template(f"{template}.jinja").render(values)


render = partial(render_in, __package__)
