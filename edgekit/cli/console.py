"""What every command prints with. Results go to standard output; progress and errors go to standard error."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from edgekit.media.cameras import hide_passwords
from edgekit.progress import Progress

# Markup is off, because class and file names are printed. Style text with `style=` or rich.text.Text.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """The text on one line, with its control characters spelled out, so that a terminal does not obey them.

    A camera's address can turn up in any message, if it was typed where a path belongs, so passwords are hidden too.
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], hide_passwords(str(text)))


def say(text: object, style: str | None = None) -> None:
    """One line of the result. No name in it can start another."""
    stdout.print(plain(text), style=style, soft_wrap=True)


def note(text: object, style: str | None = None) -> None:
    """A message that is not part of the result. Lines after its first are indented, so none passes for a result."""
    stderr.print("\n  ".join(map(plain, str(text).split("\n"))), style=style, soft_wrap=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, allow_nan=False), flush=True)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None, text_columns: int = 1
) -> None:
    """The first `text_columns` are aligned left, and the others, which hold figures, right."""
    from rich import box
    from rich.table import Table

    if title:
        say(title, "bold")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(plain(column), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    # In a file or a pipe, a row stays on one line.
    console = stdout if stdout.is_terminal else Console(markup=False, highlight=False, emoji=False, width=10_000)
    console.print(table)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar that follows the current stage or, where standard error is not a terminal, one line a stage."""
    if not stderr.is_terminal:
        yield _stage_lines()
        return
    from rich import progress

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda stage, done, total: bar.update(task, description=plain(stage), completed=done, total=total or None)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)


def _stage_lines() -> Progress:
    announced = set()

    def announce(stage: str, done: int, total: int) -> None:
        if stage not in announced:
            announced.add(stage)
            note(f"{stage}...")

    return announce
