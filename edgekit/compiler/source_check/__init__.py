"""Checking a finished bundle against the uncut source file."""

from edgekit.compiler.source_check.bundle_check import check_bundle, opened
from edgekit.compiler.source_check.recording import Recording, record
from edgekit.compiler.source_check.source_file import SourceFile

__all__ = ["Recording", "SourceFile", "check_bundle", "opened", "record"]
