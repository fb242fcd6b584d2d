"""The files of a repository on the Hugging Face Hub, taken from the hub client's cache where there is no network."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub
import msgspec
from huggingface_hub import constants
from huggingface_hub.errors import RevisionNotFoundError

from edgekit.bundle import cache_folder, sha256, write_file
from edgekit.errors import EdgekitError, ModelError, needing_extras

log = logging.getLogger("edgekit")

_ADDRESS = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<rest>.+?))?/?")

Choice = tuple[str | None, str | None]
"""A revision and an ONNX file."""


@dataclass
class Repository:
    name: str
    revision: str | None
    commit: str
    files: list[str]
    snapshot: Path | None = None  # the cached copy, where the hub did not answer

    @property
    def key(self) -> str:
        return sha256(f"{self.name}@{self.commit}".encode())[:16]

    @property
    def listing(self) -> Path:
        """Where `files` is kept. The client's cache cannot tell a file that was never fetched from one that is not."""
        return cache_folder() / "hub" / f"{self.key}.json"

    def path_of(self, file: str) -> Path:
        if not self.snapshot:
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        if not (self.snapshot / file).is_file():
            raise ModelError(f"It lacks {file}.")
        return self.snapshot / file

    def settings(self, file: str) -> dict[str, Any]:
        return json.loads(self.path_of(file).read_bytes()) if file in self.files else {}


@contextmanager
def open_repository(address: str) -> Iterator[tuple[Repository, str | None]]:
    """The repository, and the ONNX file if the address names one. Failures in the block get their explanation here."""
    name, choices = _parse(address)
    outage = None
    try:
        with needing_extras():
            try:
                found = _on_the_hub(name, choices)
            except (RevisionNotFoundError, ImportError):
                raise
            except Exception as error:
                if not (cached := _in_the_cache(name, choices)):
                    raise
                found, outage = cached, _reason(error)
            yield found
    except EdgekitError as error:
        if not outage:
            raise
        raise ModelError(
            f"Cannot get hf://{name}: {outage}. The cached copy does not serve: {error} Convert it once when online."
        ) from None
    except Exception as error:  # the hub client, its HTTP library and the files' own faults share no other base
        raise ModelError(
            f"Cannot get hf://{name}: {_reason(error)}."
            " Check the name and the network; a private model needs `hf auth login`."
        ) from None
    if outage:
        level = logging.INFO if constants.HF_HUB_OFFLINE else logging.WARNING
        log.log(level, "Using the cached commit %s of hf://%s: %s.", found[0].commit[:7], name, outage)


def _parse(address: str) -> tuple[str, list[Choice]]:
    """A revision may hold slashes, as `refs/pr/1` does, so there can be several places at which the file starts."""
    parts = _ADDRESS.fullmatch(address)
    rest = parts["rest"].split("/") if parts and parts["rest"] else []
    has_file = bool(rest) and rest[-1].lower().endswith(".onnx")
    if parts and not parts["revision"] and (has_file or not rest):
        return parts["name"], [(None, parts["rest"])]
    if parts and parts["revision"]:
        least = 2 if parts["revision"] == "refs" else 0
        ends = range(least, len(rest)) if has_file else [len(rest)]
        choices: list[Choice] = [
            (unquote("/".join([parts["revision"], *rest[:end]])), "/".join(rest[end:]) or None) for end in ends
        ]
        if choices:
            return parts["name"], choices
    raise ModelError(
        f"hf://{address} is not a model's address. Write hf://owner/name, or hf://owner/name@revision/file.onnx"
        " with either of those two parts."
    )


def _on_the_hub(name: str, choices: list[Choice]) -> tuple[Repository, str | None]:
    """Git allows no two branches of which one is the other's folder, so at most one choice exists."""
    revision, file = choices[0]
    try:
        info = huggingface_hub.model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except RevisionNotFoundError:
        if choices[1:]:
            with suppress(RevisionNotFoundError):
                return _on_the_hub(name, choices[1:])
        raise
    repository = Repository(name, revision, str(info.sha), [entry.rfilename for entry in info.siblings or ()])
    with suppress(OSError):  # with no listing, the cached files stand for it
        repository.listing.parent.mkdir(parents=True, exist_ok=True)
        write_file(repository.listing, json.dumps(repository.files).encode())
    return repository, file


def _in_the_cache(name: str, choices: list[Choice]) -> tuple[Repository, str | None] | None:
    for revision, file in choices:
        try:
            folder = huggingface_hub.snapshot_download(
                name, revision=revision, local_files_only=True, allow_patterns=[]
            )
        except OSError:
            continue
        snapshot = Path(folder)
        cached = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if not path.is_dir())
        repository = Repository(name, revision, snapshot.name, cached, snapshot)
        with suppress(OSError, ValueError, msgspec.DecodeError):
            repository.files = msgspec.json.decode(repository.listing.read_bytes(), type=list[str])
        return repository, file
    return None


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
