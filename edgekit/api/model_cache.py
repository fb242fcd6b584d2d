"""Converting a model file once, and finding its bundle again by the file's content."""

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from edgekit.api.conversion import StrPath, convert, log
from edgekit.bundle import Bundle, cache_folder, write_file
from edgekit.errors import BundleError, ModelError, VerificationError, needing_extras

if TYPE_CHECKING:
    pass


_CODE = ("bundle", "compiler", "compare", "layers", "runtime", "tasks")  # the packages that shape a bundle


def cached_bundle(model: StrPath) -> Bundle:
    """The default bundle of a source model, converted once for each content of its files and of edgekit's code."""
    path, beside = Path(model), ""
    if os.fspath(model).startswith("hf://"):
        with needing_extras():
            from edgekit.compiler.importer.hub import fetch

            path, metadata = fetch(os.fspath(model).removeprefix("hf://"), None)
        beside = json.dumps(metadata)
    entry = _CacheEntry(path, beside)
    try:
        bundle = _open_whole(entry.place())
    except (OSError, ValueError, msgspec.DecodeError, BundleError):
        return _convert_into_cache(model, entry)
    if "assumed" in bundle.manifest.spec.origins.values():
        for note in bundle.manifest.report["source_notes"]:
            log.warning("%s", note)
    return bundle


def _open_whole(place: Path) -> Bundle:
    bundle = Bundle.open(place)
    bundle.check_files()
    return bundle


class _CacheEntry(NamedTuple):
    """Its paths follow what the files hold at the moment of asking."""

    path: Path
    beside: str  # whatever else describes the model

    def listing(self) -> Path:
        """The note of which weight files this ONNX file names, which saves parsing it."""
        if not self.path.is_file():
            raise FileNotFoundError(self.path)
        return cache_folder() / "bundles" / f"{_digest([self.path], _code_digest() + self.beside)}.json"

    def place(self) -> Path:
        listing = self.listing()
        weights = [self.path.parent / name for name in msgspec.json.decode(listing.read_bytes(), type=list[str])]
        return listing.with_name(f"{_digest(weights, listing.stem)}.edgekit")


def _convert_into_cache(model: StrPath, entry: _CacheEntry) -> Bundle:
    from filelock import FileLock

    with needing_extras():
        from edgekit.compiler.importer.files import load
        from edgekit.compiler.legacy import weight_files

    load(entry.path)  # says what is wrong with the file
    try:
        listing = entry.listing()
        listing.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(listing.with_suffix(".lock")):
            write_file(listing, json.dumps(weight_files(entry.path)).encode())
            place = entry.place()
            with suppress(BundleError):  # another process may have made it meanwhile
                return _open_whole(place)
            shutil.rmtree(place, ignore_errors=True)
            place.unlink(missing_ok=True)  # where it was no folder
            log.info("Converting %s once, into %s.", model, place)
            try:
                bundle = convert(model, place, build=False)
            except VerificationError as error:  # a Detector has no precision to choose
                log.warning("%s It is converted in FP32 instead.", error)
                bundle = convert(model, place, "fp32", build=False)
            if entry.listing() != listing or entry.place() != place:
                shutil.rmtree(place)
                raise ModelError(f"{model} changed while it was being converted. Try again once it is written.")
            return bundle
    except OSError as error:
        raise BundleError(f"The bundle cannot be cached: {error}. Set EDGEKIT_CACHE to a writable folder.") from None


@cache
def _code_digest() -> str:
    return _digest(sorted(file for folder in _CODE for file in (Path(__file__).parents[1] / folder).rglob("*.py")), "")


def _digest(files: Sequence[Path], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()[:32]
