"""Starting another Python."""

import os
import sys
from pathlib import Path


def child_environment() -> dict[str, str]:
    """With this a child finds the same packages, however this process came by them."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
