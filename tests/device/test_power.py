import functools
import os
import threading
from pathlib import Path

import pytest

from edgekit.benchmark import latency
from edgekit.benchmark.latency import most_cameras
from edgekit.device import sensors
from edgekit.device.sensors import Power, read_watts, while_sensing
from tests.support.cli import run_cli
from tests.support.jetson_trees import AGX_RAILS, NANO_RAILS, jetson_tree, write
from tests.support.toys import toy_bundle


@pytest.mark.parametrize(("rails", "total"), [(AGX_RAILS, 6 + 3 + 2), (NANO_RAILS, 6), ({}, None)])
def test_no_rail_is_counted_twice(tmp_path, rails, total):
    assert read_watts(jetson_tree(tmp_path, rails=rails)) == total


def test_a_cool_board_is_not_throttled_and_nothing_is_written(tmp_path):
    before = {path: path.stat().st_mtime_ns for path in jetson_tree(tmp_path).rglob("*")}
    assert while_sensing(lambda: "result", tmp_path) == ("result", Power(11, 51.25, ()))
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_throttling_is_named(tmp_path):
    write(jetson_tree(tmp_path), {"sys/class/thermal/cooling_device1/cur_state": "3\n"})
    _, power = while_sensing(lambda: write(tmp_path, {"sys/class/hwmon/hwmon3/oc3_event_cnt": "195\n"}), tmp_path)
    assert power.throttled_by == ("devfreq-17000000.gpu", "over-current")


@pytest.mark.parametrize(
    "off", ["thermal/thermal_zone1/temp", "thermal/cooling_device1/cur_state", "hwmon/hwmon3/oc3_event_cnt"]
)
def test_a_sensor_that_is_switched_off_leaves_the_others_read(tmp_path, monkeypatch, off):
    """Its file answers EAGAIN, as an empty pipe that does not block does."""
    jetson_tree(tmp_path)
    real_open, (empty, unused) = Path.open, os.pipe()
    os.set_blocking(empty, False)

    def opening(path, *arguments, **options):
        if path == tmp_path / "sys/class" / off:
            return os.fdopen(empty, "rb", closefd=False)
        return real_open(path, *arguments, **options)

    readings, enough = iter([6, 6]), threading.Event()
    monkeypatch.setattr(Path, "open", opening)
    monkeypatch.setattr(sensors, "read_watts", lambda root: next(readings, None) or enough.set() or 30)
    _, power = while_sensing(lambda: enough.wait(5), tmp_path)
    os.close(empty)
    os.close(unused)
    assert power.watts >= 18
    assert (power.celsius, power.throttled_by) == (51.25, ())


def test_a_counter_that_could_not_be_read_at_first_is_no_throttling(tmp_path):
    counter = "sys/class/hwmon/hwmon3/oc3_event_cnt"
    write(jetson_tree(tmp_path), {counter: ""})
    assert while_sensing(lambda: write(tmp_path, {counter: "194\n"}), tmp_path)[1].throttled_by == ()


def test_no_mean_is_given_if_the_sensing_stopped_early(tmp_path, monkeypatch):
    monkeypatch.setattr(sensors, "_hottest_celsius", lambda root: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        while_sensing(lambda: None, jetson_tree(tmp_path))


@pytest.mark.parametrize("cameras", [0, 1, 2, 7, 8, 37])
def test_cameras_are_counted_against_the_deadline(cameras):
    assert most_cameras(lambda count: count * 0.003, (cameras + 0.5) * 0.003) == cameras


def test_bench_reports_frames_per_joule_on_a_jetson(tmp_path, monkeypatch):
    monkeypatch.setattr(latency, "while_sensing", functools.partial(while_sensing, root=jetson_tree(tmp_path)))
    toy = toy_bundle(tmp_path / "toy").path
    out = run_cli("bench", toy, "--runs", 3, "--seconds", 0.02, "--fps", 500, "--frame", "64x48", "--device", "cpu").out
    figures = dict(line.strip().rsplit(None, 1) for line in out.splitlines() if " " in line.strip())
    figures = {name.strip(): value for name, value in figures.items()}
    assert (figures["Module power (W)"], figures["throttled_by:"]) == ("11", "nothing")
    assert float(figures["Frames a joule"]) == pytest.approx(float(figures["Overlapped (frames/s)"]) / 11, rel=0.02)
    assert "Cameras within 2 ms" in figures
