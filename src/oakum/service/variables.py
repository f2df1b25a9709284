"""Changes to the environment, for repeating in another process."""

import os
from collections.abc import Mapping

Changes = dict[str, str | None]


def changes_from(before: Mapping[str, str]) -> Changes:
    """What has happened to the environment since. None is a variable that has been removed."""
    now = dict(os.environ)
    return {name: now.get(name) for name in before.keys() | now.keys() if before.get(name) != now.get(name)}


def change(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
