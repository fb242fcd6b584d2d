"""Importing TensorRT, and collecting its errors and warnings."""

import collections
import functools
import importlib
import importlib.util
import logging
import re
from typing import Any

from edgekit.device import is_jetson
from edgekit.errors import EngineError

log = logging.getLogger("edgekit.tensorrt")

_OLDEST = (10, 3)
_MOST_WARNINGS = 10
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


class TensorRT:
    """The imported TensorRT module, with the one logger that a process may give it."""

    def __init__(self, api: Any) -> None:
        self.api = api
        self.is_rtx: bool = api.__name__ == "tensorrt_rtx"
        self.version = tuple(int(part) for part in api.__version__.split(".")[:3])
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {api.__version__}"
        self.errors: collections.deque[str] = collections.deque(maxlen=100)
        self.warnings: list[str] = []  # the first few distinct warnings and errors
        if not self.is_rtx and self.version < _OLDEST:
            raise EngineError(f"{self.name} is too old. Upgrade to 10.3 or later, which on a Jetson is JetPack 6.1.")
        errors, warnings = self.errors, self.warnings

        class Logger(api.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(api.ILogger.Severity.ERROR):
                    errors.append(message)
                warning = f"TensorRT: {message.strip()}"
                new = int(severity) <= int(api.ILogger.Severity.WARNING) and not _is_repeated(warning, warnings)
                if new and len(warnings) < _MOST_WARNINGS:
                    warnings.append(warning)
                shown = new and severity == api.ILogger.Severity.WARNING  # `failure` reports the errors
                log.log(logging.WARNING if shown else logging.DEBUG, "%s", warning)

        self.logger = Logger()
        if not self.is_rtx:
            api.init_libnvinfer_plugins(self.logger, "")

    @property
    def has_weak_typing(self) -> bool:
        """Whether builder flags can choose the precision, as they can only on TensorRT 10."""
        return not self.is_rtx and self.version < (11, 0)

    def failure(self, what: str) -> EngineError:
        """Make an error that quotes the last logged error, and the first, which may only concern a skipped tactic."""
        ends = dict.fromkeys((self.errors[0], self.errors[-1]) if self.errors else ["it gave no reason"])
        self.errors.clear()
        return EngineError(f"{self.name} could not {what}: {'; '.join(ends)}")


def _is_repeated(warning: str, earlier: list[str]) -> bool:
    """Tell whether a warning differs from an earlier one only in numbers, as those of skipped tactics do."""
    return _NUMBER.sub("", warning) in (_NUMBER.sub("", one) for one in earlier)


def installed_module() -> str | None:
    """Return the name of the installed TensorRT module, or None, without importing it."""
    return next((name for name in ("tensorrt", "tensorrt_rtx") if importlib.util.find_spec(name)), None)


@functools.cache
def load_tensorrt() -> TensorRT:
    """Import TensorRT, or raise EngineError with the command that installs it."""
    fix = (
        "Run `sudo apt install python3-libnvinfer`, and make the virtual environment with --system-site-packages."
        if is_jetson()
        else "Run `pip install tensorrt`."
    )
    module = installed_module()
    if module is None:
        raise EngineError(f"TensorRT is not installed for this Python. {fix} Or choose the device 'cpu'.")
    try:
        return TensorRT(importlib.import_module(module))
    except (ImportError, OSError) as error:
        raise EngineError(f"TensorRT is installed but does not load: {error}. {fix}") from None
