"""A Griffe extension. It turns the two habits that docstrings take from reStructuredText into Markdown."""

import re
import textwrap

import griffe

EXAMPLE = re.compile(r"::\n((?:\n+ {4}.*)+)")
OPTIONS = re.compile(r"^(?=``\w+``(?:, ``\w+``)*: )", re.MULTILINE)


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = OPTIONS.sub("- ", obj.docstring.value)
            obj.docstring.value = EXAMPLE.sub(_fenced, text)


def _fenced(example):
    return f":\n\n```python\n{textwrap.dedent(example[1]).strip()}\n```"
