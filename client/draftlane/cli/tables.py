"""Tables for the terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints a table.

    Cells are plain text, never markup, and are never cut short: a narrow terminal wraps whole lines instead.
    """
    body = list(rows)
    widths = [
        max(*map(len, heading.split()), *(len(row[index]) for row in body)) for index, heading in enumerate(headings)
    ]
    table = Table(
        *(Column(h, justify="right", width=w) for h, w in zip(headings, widths, strict=True)), box=None, pad_edge=False
    )
    for row in body:
        table.add_row(*(printable(text) for text in row))
    Console(markup=False, emoji=False, highlight=False, width=sum(widths) + 2 * len(widths)).print(table)
