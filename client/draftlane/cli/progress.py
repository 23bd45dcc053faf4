"""Progress on stderr. Bars need a terminal; elsewhere only a download, which can take minutes, says anything."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from draftlane.cli.processes import OnEvent

_LINE_SECONDS = 10


def _bars() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    return Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=3600,
    )


@contextmanager
def start_up_progress() -> Iterator[OnEvent]:
    tasks: dict[str, TaskID] = {}
    next_line = 0.0

    def on_event(name: str, record: dict[str, Any]) -> None:
        nonlocal next_line
        stage = record.get("event")
        total = record.get("total_bytes")
        if stage == "starting":
            tasks[name] = bars.add_task(f"{name}: starting", total=None)
        elif stage == "ready":
            bars.update(tasks[name], description=f"{name}: ready", completed=1, total=1)
        elif stage == "drafter chosen" and not bars.disable:
            bars.console.out(f"Drafting with {record['choice']}.", highlight=False)
        elif total:
            description = f"{name}: {stage} {record['model']} ({total / 1e9:.2f} GB)"
            bars.update(tasks[name], description=description, completed=record["done_bytes"], total=total)
            if bars.disable and stage == "downloading" and time.monotonic() > next_line:
                next_line = time.monotonic() + _LINE_SECONDS
                bars.console.out(f"{description}: {record['done_bytes'] / total:.0%}", highlight=False)

    with _shown(_bars()) as bars:
        yield on_event


@contextmanager
def counted_progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    with _shown(_bars()) as bars:
        task = bars.add_task(description, total=total)
        yield lambda done: bars.advance(task, done)


@contextmanager
def logged_progress(description: str, total: int, done: int) -> Iterator[Callable[[], None]]:
    """Counts work that may run unattended. With no terminal, it prints a line every few seconds."""
    next_line = 0.0

    def advance() -> None:
        nonlocal done, next_line
        done += 1
        bars.update(task, completed=done)
        if bars.disable and time.monotonic() > next_line:
            next_line = time.monotonic() + _LINE_SECONDS
            bars.console.out(f"{description}: {done} of {total}", highlight=False)

    with _shown(_bars()) as bars:
        task = bars.add_task(description, total=total, completed=done)
        yield advance


@contextmanager
def described_progress() -> Iterator[Callable[[str, float], None]]:
    """Shows long work by a description and the share that is done. With no terminal, it prints a line now and then."""
    next_line = 0.0

    def show(description: str, share: float) -> None:
        nonlocal next_line
        bars.update(task, description=description, completed=share)
        if bars.disable and time.monotonic() > next_line:
            next_line = time.monotonic() + _LINE_SECONDS
            bars.console.out(f"{description} ({share:.0%})", highlight=False)

    with _shown(_bars()) as bars:
        task = bars.add_task("", total=1)
        yield show


@contextmanager
def _shown(bars: Progress) -> Iterator[Progress]:
    if bars.disable:
        yield bars  # stopping even a disabled display prints an empty line
    else:
        with bars:
            yield bars
