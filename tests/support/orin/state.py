"""What a test and the stand-ins share, across processes: the board's settings, and a journal of what was asked."""

import json
import os
from pathlib import Path

FOLDER = "STAND_IN_ORIN"  # the variable that names where both are kept


def folder():
    return Path(os.environ[FOLDER])


def settings():
    return json.loads((folder() / "settings.json").read_text())


def note(event, **details):
    with (folder() / "journal").open("a") as journal:
        print(json.dumps([event, details | {"pid": os.getpid()}]), file=journal)


def noted(event):
    entries = map(json.loads, (folder() / "journal").read_text().splitlines())
    return [details for kind, details in entries if kind == event]
