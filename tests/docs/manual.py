"""Reads the manual: its pages, sections, tables and fenced blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^(?:<!-- (run|tested by): (.+) -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
_USES_OAKUM = re.compile(r"(?:^|[\s/(])oakum [a-z-]|-m oakum|import oakum", re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    code: str
    machines: tuple[str, ...]
    tested_by: str | None

    def __str__(self):
        return f"{Path(self.page).name}:{self.line}"

    @property
    def file_name(self):
        named = re.match(r"# (\w+\.py)\n", self.code)
        return named and named[1]

    @property
    def is_program(self):
        if self.language == "sh":
            return bool(_USES_OAKUM.search(re.sub(r"#.*", "", self.code)))
        return self.language == "python" and not self.file_name

    @property
    def files(self):
        """The blocks of its page that it names, as ``model.py`` or as ``model:load``."""
        named = {f"{stem}.py" for stem in re.findall(r"(\w+)(?:\.py\b|:\w)", self.code)}
        return [block for block in blocks(self.page) if block.file_name in named and block != self]

    @property
    def promised_lines(self):
        code = "".join(block.code for block in [*self.files, self])
        return re.findall(r"^ *print\(.*\)  # (.+)$", code, re.MULTILINE)


def text(page):
    return (ROOT / page).read_text()


def blocks(*pages):
    for page in pages or PAGES:
        whole = text(page)
        for found in _BLOCK.finditer(whole):
            mark, value, language, code = found.groups()
            line = whole.count("\n", 0, found.start(4))
            machines = tuple(value.split()) if mark == "run" else ("cpu",)
            yield Block(page, line, language, code, machines, value if mark == "tested by" else None)


def section(page, heading):
    """The text under a second-level heading."""
    _, found, rest = text(page).partition(f"\n## {heading}\n")
    assert found, f"{page} has no section {heading!r}."
    return rest.partition("\n## ")[0]


def rows(markdown):
    """The cells of every table's rows, without the headers."""
    bodies = re.findall(r"^\|[-|]+\|\n((?:\|.*\n?)+)", markdown, re.MULTILINE)
    return [line.strip("| ").split(" | ") for body in bodies for line in body.splitlines()]


def quoted(markdown):
    return re.findall(r"`([^`]+)`", markdown)


def first_column(markdown):
    return [name for row in rows(markdown) for name in quoted(row[0])]


def sources(folder, *suffixes):
    return [path for path in sorted((ROOT / folder).rglob("*")) if path.suffix in suffixes]
