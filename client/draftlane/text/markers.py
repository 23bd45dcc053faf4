"""Finds a marker in text that arrives in pieces."""


def split_at(marker: str, text: str) -> tuple[str, str, str | None]:
    """What comes before it; any ending that may still become it; and if it is there, what follows it."""
    before, found, after = text.partition(marker)
    if found:
        return before, "", after
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    start = next((start for start in starts if marker.startswith(text[start:])), len(text))
    return text[:start], text[start:], None
