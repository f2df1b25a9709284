"""A MkDocs hook. Each file outside docs/ that the manual links to becomes a page of the site.

So the same links work in the repository and in the site, and strict mode checks them all.
"""

import json
import os
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files, config):
    waiting = [DOCS / page.src_uri for page in files.documentation_pages()]
    while waiting:
        source = waiting.pop()
        for link in LINK.findall(source.read_text()):
            target = (source.parent / link).resolve()
            if target.is_file() and _address(target) not in files.src_uris:
                page = File.generated(
                    config, _address(target), content=_markdown(target), inclusion=InclusionLevel.NOT_IN_NAV
                )
                files.append(page)
                if target.suffix == ".md":
                    waiting.append(target)


def on_page_markdown(markdown, page, **_):
    return markdown if page.file.generated_by else _relinked(markdown, DOCS / page.file.src_uri)


def _address(path):
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    return f"repository/{path.relative_to(ROOT)}".removesuffix(".md") + ".md"


def _markdown(path):
    if path.suffix == ".md":
        return _relinked(path.read_text(), path)
    if path.suffix == ".ipynb":
        cells = [
            (cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_text())["cells"]
        ]
        return "\n\n".join(_fenced("python", text) if kind == "code" else text for kind, text in cells)
    return f"# {path.relative_to(ROOT)}\n\n{_fenced(path.suffix.lstrip('.'), path.read_text())}"


def _fenced(language, code):
    return f"````{language}\n{code.rstrip()}\n````"


def _relinked(markdown, source):
    folder = Path(_address(source)).parent
    return LINK.sub(
        lambda link: os.path.relpath(_address((source.parent / link[0]).resolve()), folder), markdown
    )
