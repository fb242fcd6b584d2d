import pytest

from edgekit.benchmark.latency import describe_machine, run_at_fixed_rate


def paced(durations, frames):
    """At 50 frames a second, on a clock that only work and sleep move."""
    now, durations = [0.0], iter(durations)

    def wait(seconds):
        now[0] += seconds

    return run_at_fixed_rate(lambda: wait(next(durations)), 50, frames, lambda: now[0], wait)


def test_a_detector_that_keeps_up_has_no_late_frame():
    run = paced([0.005] * 100, 100)
    assert (run.late, run.dropped, run.latency.max_ms) == (0, 0, pytest.approx(5))


def test_frames_due_during_a_stall_count_as_late_or_dropped():
    run = paced([0.005] * 20 + [0.205] + [0.005] * 100, 100)
    assert (run.late, run.dropped, run.latency.max_ms) == (1, 9, pytest.approx(205))


def test_latency_includes_the_wait_for_the_frame_before():
    run = paced([0.035, 0.010, 0.010], 3)
    assert (run.late, run.dropped, run.latency.p50_ms) == (2, 0, pytest.approx(25))


def test_a_jetsons_power_mode_and_clock_are_reported(tmp_path):
    files = {
        "proc/device-tree/model": "NVIDIA Jetson AGX Orin\0",
        "var/lib/nvpmodel/status": "pmode:0000",
        "sys/class/devfreq/17000000.gpu/min_freq": "306000000\n",
        "sys/class/devfreq/17000000.gpu/max_freq": "1300500000\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    found = describe_machine("cpu", tmp_path)
    assert (found["board"], found["power_mode"]) == ("NVIDIA Jetson AGX Orin", "0")
    assert found["gpu_clock"] == "306 to 1300 MHz"
