"""Text for messages."""


def printable(text: str) -> str:
    """With escapes in place of whatever a terminal would obey, or a font lacks."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
