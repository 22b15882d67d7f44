"""The little HTML that reports need in a notebook. Whatever is passed as text is escaped."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

_CELL = "padding:2px 10px;vertical-align:top;white-space:pre-wrap"
_CODE = "font-family:monospace;overflow-wrap:anywhere"


def page(*parts: str) -> str:
    """Takes HTML. The classes keep MathJax away from a `$` in the user's text."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def code(text: str) -> str:
    return f'<pre style="white-space:pre-wrap">{escape(text)}</pre>'


def picture(png: bytes, description: str, width: int) -> str:
    source = f"data:image/png;base64,{b64encode(png).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" width="{width}">'


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: int = 0) -> str:
    """Returns an HTML table, of which the first `numbers` columns hold numbers."""

    def row_of(tag: str, cells: Sequence[str], style: str = "") -> str:
        styles = [f"{_CELL};text-align:right;white-space:nowrap"] * numbers
        styles += [f"{_CELL};text-align:left;{style}"] * (len(cells) - numbers)
        pairs = zip(styles, map(escape, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} style="{x}">{text}</{tag}>' for x, text in pairs) + "</tr>"

    body = "".join(row_of("td", row, _CODE) for row in rows)
    head = f"<thead>{row_of('th', headings)}</thead>" if headings else ""
    return f'<table style="margin-left:0">{head}<tbody>{body}</tbody></table>' if body else ""
