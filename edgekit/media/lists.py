"""Lists of cameras in a file or in the environment, which keep passwords off the command line."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from edgekit.errors import InputError
from edgekit.media.files import read_text

_SUFFIXES = (".streams", ".txt")
_VARIABLE = re.compile(r"env:(\w+)")
_LINE = re.compile(r"""(?:([^=:/?@]+?)\s*=\s*)?(["']?)(.*)\2""")  # NAME = ADDRESS, in quotes or not


class Entry(NamedTuple):
    name: str | None
    text: str
    folder: Path  # where a relative path starts
    place: str  # for a message, which must not quote the line


def read_list(source: object) -> list[Entry] | None:
    """The lines of a text file or of `env:NAME`, or None if the source is neither."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    if variable := _VARIABLE.fullmatch(text):
        if variable[1] not in os.environ:
            raise InputError(f"The environment variable {variable[1]} is not set. Set it to a camera's address.")
        content, folder = os.environ[variable[1]], Path()
    elif text.lower().endswith(_SUFFIXES) and os.path.isfile(text):  # noqa: PTH113 (Path's can raise)
        content, folder = read_text(Path(text)), Path(text).parent
    else:
        return None
    entries = [
        Entry(match[1], match[3], folder, f"Line {number} of {text}")
        for number, line in enumerate(content.split("\n"), 1)
        if line.strip() and not line.strip().startswith("#") and (match := _LINE.fullmatch(line.strip()))
    ]
    if not entries:
        raise InputError(f"{text} lists no camera. Write one a line, as ADDRESS or as NAME = ADDRESS.")
    return entries
