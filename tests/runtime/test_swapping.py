"""A bundle that is replaced while it is loaded gives one whole version, and is never called damaged."""

import shutil
import threading

import pytest

import edgekit
from edgekit.bundle import Bundle, publishing, with_one_version
from edgekit.compiler.network import Network
from edgekit.errors import BundleError
from tests.support.interrupts import Trace, points_of
from tests.support.toys import locator, picture, toy_bundle

FRAME = picture(192, 128, red=(21, 31, 61, 91))


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two bundles that share no file."""
    folder, large = tmp_path_factory.mktemp("versions"), locator(192, 128)
    renamed = Network(large.model, large.spec.with_head(large.spec.head, ("r", "g", "b")))
    return toy_bundle(folder / "old").path, toy_bundle(folder / "new", renamed).path


def answer(detector):
    found = detector(FRAME)
    return found.labels[0], *found.xyxy[0].tolist()


@pytest.fixture(scope="module")
def answers(versions):
    return [answer(edgekit.Detector(version, device="cpu")) for version in versions]


def publish(version, path):
    with publishing(path) as draft:
        shutil.copytree(version, draft, dirs_exist_ok=True)


def relink(version, path):
    path.with_name("link").symlink_to(version)
    path.with_name("link").replace(path)


def overwrite(version, path):
    shutil.copytree(version, path, dirs_exist_ok=True)


@pytest.mark.parametrize("swap", [publish, relink, overwrite])
@pytest.mark.parametrize("how", ["open", "reload"])
def test_a_swap_at_any_point_of_a_load_gives_one_version(versions, answers, tmp_path, swap, how, monkeypatch):
    monkeypatch.setattr("edgekit.bundle.reader._PAUSE_SECONDS", 0)
    path, running = tmp_path / "live.edgekit", edgekit.Detector(versions[0], device="cpu")

    def load():
        return edgekit.Detector(path, device="cpu") if how == "open" else running.reload(path) or running

    swap(versions[0], path)
    points = [point for point in points_of(load) if point[0][0].endswith(("reader.py", "versions.py", "runner.py"))]
    seen = set()
    for point in points:
        swap(versions[0], path)
        with Trace(point, lambda: swap(versions[1], path)):
            detector = load()
        seen.add(answer(detector))
    assert seen == set(answers)


def test_reloads_succeed_while_the_bundle_is_replaced_without_pause(versions, answers, tmp_path):
    path, done = tmp_path / "live.edgekit", threading.Event()
    publish(versions[0], path)

    def keep_swapping():
        while not done.is_set():
            for version in versions:
                publish(version, path)

    swapper = threading.Thread(target=keep_swapping)
    with edgekit.Detector(path, device="cpu") as detector:
        swapper.start()
        try:
            for _ in range(30):
                detector.reload(path)
                assert answer(detector) in answers
        finally:
            done.set()
            swapper.join()


@pytest.mark.parametrize("midway", ["between two renames", "half copied"])
def test_a_swap_in_two_steps_is_waited_for(versions, answers, tmp_path, midway, monkeypatch):
    path = tmp_path / "live.edgekit"
    if midway == "half copied":
        overwrite(versions[0], path)
        shutil.copy(versions[1] / "model.onnx", path)
    monkeypatch.setattr("edgekit.bundle.reader.time.sleep", lambda _: overwrite(versions[1], path))
    assert answer(edgekit.Detector(path, device="cpu")) == answers[1]


def test_a_bundle_that_was_opened_before_the_swap_loads_the_new_version(versions, answers, tmp_path):
    publish(versions[0], path := tmp_path / "live.edgekit")
    with edgekit.Detector(path, device="cpu") as detector:
        earlier = detector.bundle
        publish(versions[1], path)
        with pytest.raises(BundleError, match="was replaced"):
            earlier.read("model.onnx")
        detector.reload(earlier)
        assert (answer(detector), detector.bundle) == (answers[1], Bundle.open(path))
        assert detector.bundle.read("model.onnx") == (path / "model.onnx").read_bytes()


def test_real_damage_is_still_refused_at_the_first_attempt(versions, tmp_path):
    overwrite(versions[0], path := tmp_path / "live.edgekit")
    shutil.copy(versions[1] / "model.onnx", path)
    attempts = []

    def log_and_read(bundle):
        attempts.append(1)
        (path / "service.log").write_text(str(attempts))
        bundle.check_files()

    with pytest.raises(BundleError, match=r"damaged: model\.onnx"):
        with_one_version(path, log_and_read)
    assert attempts == [1]
