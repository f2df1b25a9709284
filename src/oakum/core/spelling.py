"""Names that users mistype."""

from collections.abc import Iterable


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence that offers the nearest of ``known``, whatever its case, if any is near."""
    import difflib  # Slow to import, and needed only after a mistake.

    by_lowercase = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), by_lowercase, 1)
    return f"Did you mean {by_lowercase[close[0]]}?" if close else otherwise
