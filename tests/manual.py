"""The manual's pages, as GitHub reads them."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.stem
        self._tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
        self._inline = [child for token in self._tokens for child in token.children or ()]

    @property
    def languages(self):
        """A block that is indented, or has no label, has the language ''."""
        return {token.info for token in self._tokens if token.type in ("fence", "code_block")}

    def blocks(self, language):
        return [x.content for x in self._tokens if x.type == "fence" and x.info == language]

    @property
    def shell_lines(self):
        return "".join(self.blocks("sh")).replace("\\\n", "").splitlines()

    @property
    def inline_code(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        return [token.attrs["href"] for token in self._inline if token.type == "link_open"]

    @property
    def headings(self):
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        return [text.content for opening, text in pairs if opening.type == "heading_open"]

    @property
    def anchors(self):
        return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in self.headings}


PAGES = {x.stem: Page(x) for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
