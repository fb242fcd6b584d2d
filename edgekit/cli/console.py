"""What every command prints with. Results go to standard output; progress and errors go to standard error."""

import functools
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
    """Return the text on one line, with control characters spelled out so that a terminal does not obey them.

    Passwords are hidden too, since a camera's address typed where a path belongs can turn up in any message.
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], hide_passwords(str(text)))


def say(text: object, style: str | None = None) -> None:
    """Print one line of the result. A line break in a name cannot start another."""
    stdout.print(plain(text), style=style, soft_wrap=True)


def note(text: object, style: str | None = None) -> None:
    """Print a message to standard error. Later lines are indented, so that none can be taken for a result."""
    stderr.print("\n  ".join(map(plain, str(text).split("\n"))), style=style, soft_wrap=True)


def print_json(content: Any) -> None:
    """Print one line of JSON."""
    print(json.dumps(content, allow_nan=False), flush=True)


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None, text_columns: int = 1
) -> None:
    """Print a table whose first `text_columns` are aligned left, and whose other columns are aligned right."""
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
    """Show a bar that follows the current stage or, if standard error is not a terminal, one line for each stage."""
    if not stderr.is_terminal:
        announce_once = functools.cache(note)
        yield lambda stage, done, total: announce_once(f"{stage}...")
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
    """Prints the package's log records as notes."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print a record, in yellow if it is a warning."""
        note(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)
