"""Reads text as people save it."""

from pathlib import Path

from charset_normalizer import from_bytes


def read_text(path: Path) -> str:
    """The file is in UTF-8, UTF-16 or Windows-1252."""
    text = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best()
    if text is None or "\0" in str(text):
        raise ValueError("expected text in UTF-8, UTF-16 or Windows-1252, got a binary file or another encoding")
    return str(text)
