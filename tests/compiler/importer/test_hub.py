"""Choosing and describing a hub model, through the hub's real client and a server on the loopback address."""

import json
import shutil
import sys

import pytest
from huggingface_hub import constants, file_download, hf_api

import edgekit
from edgekit import sample
from edgekit.compiler.importer import read_source
from edgekit.compiler.importer.hub import fetch
from edgekit.errors import ModelError
from tests.compiler.heads.real import analysed, anonymous
from tests.support.hub_server import Hub, commit_of

MODEL = sample.MODEL.read_bytes()
PROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"shortest_edge": 800}}
CONFIGURATION = {
    "config.json": json.dumps({"id2label": dict(enumerate("abcde"))}).encode(),
    "preprocessor_config.json": json.dumps(PROCESSOR).encode(),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "hf")}
    settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # older clients' copy
    assert file_download.hf_hub_url("owner/name", "file").startswith(server.url)
    monkeypatch.setenv("EDGEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.stop()


@pytest.fixture
def files(hub):
    return hub.revisions["main"]


def test_the_only_or_the_named_onnx_file_is_taken(files):
    files["small.onnx"] = MODEL
    assert read_source("hf://owner/name").sha256 == read_source(sample.MODEL).sha256
    files["large.onnx"] = b"other"
    with pytest.raises(ModelError, match=r"holds small\.onnx, large\.onnx\. Name one"):
        read_source("hf://owner/name")
    assert read_source("hf://owner/name@main/small.onnx").sha256 == read_source(sample.MODEL).sha256


def test_the_configuration_gives_names_and_recipe(files):
    files |= CONFIGURATION | {"model.onnx": anonymous(sample.MODEL).SerializeToString()}
    spec = analysed("hf://owner/name").network.spec
    assert spec.names == tuple("abcde")
    assert (spec.recipes[0].mean[0], spec.recipes[0].std[0], spec.origins["std"]) == (127.5, 63.75, "read")


def test_a_checkpoint_names_the_extra_that_exports_it(files, monkeypatch):
    files |= CONFIGURATION
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match=r"torch, which is not installed.*edgekit\[transformers\]"):
        read_source("hf://owner/name")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("name", "Write hf://owner/name"),
        ("owner/name/weights.pt", "Write hf://owner/name"),
        ("owner/name@refs/model.onnx", "Write hf://owner/name"),
        ("owner/other", "Cannot get hf://owner/other: 404"),
        ("owner/name@v9/onnx/model.onnx", "Revision Not Found .*/v9\\b(?!%)"),
        ("owner/name", "neither"),
    ],
)
def test_an_address_with_no_model_is_explained(address, message, hub):
    with pytest.raises(ModelError, match=message):
        read_source(f"hf://{address}")


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs/convert/onnx", "v1.0+int8", "team/new/head"])
def test_a_revision_may_hold_slashes_online_and_offline(hub, revision):
    hub.revisions["main"] |= {"model.onnx": b"main", "pr/1/model.onnx": b"main"}
    hub.revisions[revision] = files = {"model.onnx": b"first", "onnx/b.ONNX": b"second"}
    spellings = revision, revision.replace("/", "%2F"), commit_of(files)
    for hub.outage in (None, 503):
        for spelling in spellings:
            for file, content in (
                ("", b"first"),
                ("/", b"first"),
                ("/model.onnx", b"first"),
                ("/onnx/b.ONNX", b"second"),
            ):
                assert fetch(f"owner/name@{spelling}{file}", None)[0].read_bytes() == content


@pytest.mark.parametrize("outage", ["offline mode", "refused", "silent", 500])
@pytest.mark.parametrize("own_cache", ["kept", "deleted"])
def test_a_cached_model_is_the_same_without_the_hub(hub, files, outage, own_cache, monkeypatch, tmp_path, caplog):
    files |= CONFIGURATION | {"onnx/model.onnx": b"graph", "onnx/model.onnx_data": b"weights", "other.onnx": b""}
    online = fetch("owner/name", None)
    assert "Using the cached commit" not in caplog.text
    if own_cache == "deleted":
        shutil.rmtree(tmp_path / "cache")
    if outage == "offline mode":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif outage == "refused":
        hub.stop()
    else:
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        hub.outage = outage
    assert fetch("owner/name", None) == online
    assert ("Using the cached commit" in caplog.text) == (outage != "offline mode")
    with pytest.raises(ModelError, match="Cannot get hf://owner/other"):
        fetch("owner/other", None)


def test_a_detector_opens_a_hub_model_offline(hub, files):
    files["model.onnx"] = MODEL
    with edgekit.Detector("hf://owner/name", device="cpu") as online:
        hub.stop()
        with edgekit.Detector("hf://owner/name", device="cpu") as offline:
            assert offline.bundle == online.bundle


def test_a_partial_cache_never_gives_another_file_or_recipe(hub, files):
    files |= CONFIGURATION | {"model.onnx": b"whole", "quantized.onnx": b"smaller"}
    cached = fetch("owner/name/quantized.onnx", None)[0]
    hub.outage = 503
    with pytest.raises(ModelError, match=r"503.*lacks model\.onnx"):
        fetch("owner/name", None)
    cached.with_name("preprocessor_config.json").unlink()
    with pytest.raises(ModelError, match=r"lacks preprocessor_config\.json"):
        fetch("owner/name/quantized.onnx", None)


def test_a_newer_commit_is_taken_when_online(files):
    for files["model.onnx"] in (b"old", b"new"):
        assert fetch("owner/name", None)[0].read_bytes() == files["model.onnx"]


def test_a_checkpoint_is_exported_once_and_again_if_the_export_is_damaged(hub, files, monkeypatch):
    exports = []

    def export(repo, revision, size, path, kind, offline):
        exports.append(offline)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"exported")

    monkeypatch.setattr("edgekit.compiler.importer.hub.export_checkpoint", export)
    files |= CONFIGURATION
    path = fetch("owner/name", None)[0]
    hub.outage = 503
    assert (fetch("owner/name", None)[0], exports) == (path, [False])
    path.write_bytes(b"export")
    assert (fetch("owner/name", None)[0].read_bytes(), exports) == (b"exported", [False, True])
