"""Recognising a Jetson, its JetPack and its power modes."""

import platform

import pytest

from edgekit.device.jetson import find_jetson, is_jetson
from tests.support.jetson_trees import AGX_MODES, NANO_MODES, NANO_SUPER_MODES, jetson_tree, write

YOCTO = "5.15.148-l4t-r36.4-1012.12+g8dc079d5c8c4"


@pytest.fixture(autouse=True)
def name_kernel(monkeypatch):
    def name(release):
        monkeypatch.setattr(platform, "release", lambda: release)

    name("5.15.148")
    return name


@pytest.mark.parametrize(
    ("kernel", "files", "expected"),
    [
        ("5.15.148-tegra", {}, True),
        (YOCTO, {}, True),
        ("5.15.148", {"proc/device-tree/compatible": "acme,carrier\0nvidia,p3767-0000\0nvidia,tegra234\0"}, True),
        ("5.15.148", {"proc/device-tree/model": "NVIDIA Jetson Orin NX\0"}, True),
        ("5.15.148", {"sys/bus/platform/devices/13e00000.host1x/uevent": ""}, True),
        ("6.6.51+rpt-rpi-2712", {"proc/device-tree/compatible": "raspberrypi,5-model-b\0brcm,bcm2712\0"}, False),
        ("6.11.0-1016-nvidia", {}, False),
    ],
    ids=["NVIDIA's kernel", "Yocto", "rebuilt kernel", "model only", "container", "Raspberry Pi", "ARM server"],
)
def test_a_jetson_is_recognised_whatever_its_kernel_is_called(tmp_path, name_kernel, kernel, files, expected):
    name_kernel(kernel)
    assert is_jetson(write(tmp_path, files)) == bool(find_jetson(tmp_path)) == expected


def test_an_image_that_is_being_built_elsewhere_has_a_jetpack_and_is_no_board(tmp_path):
    write(tmp_path, {"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1\n"})
    assert (is_jetson(tmp_path), find_jetson(tmp_path).extra) == (False, "jetpack6")


def test_yoctos_jetpack_and_decoder_are_found(tmp_path, name_kernel):
    name_kernel(YOCTO)
    jetson = find_jetson(write(tmp_path, {"usr/lib/gstreamer-1.0/libgstnvvideo4linux2.so": ""}))
    assert (jetson.extra, jetson.has_decoder) == ("jetpack6", True)


@pytest.mark.parametrize(
    ("l4t", "jetpack", "extra"),
    [
        ("36.2.0", "6.0", "jetpack6"),
        ("36.4.0", "6.1", "jetpack6"),
        ("36.4.2", "6.1", "jetpack6"),
        ("36.4.3", "6.2", "jetpack6"),
        ("36.5.2", "6.2", "jetpack6"),
        ("39.2.1", "7.2", "jetpack7"),
    ],
)
def test_each_release_has_its_jetpack(tmp_path, l4t, jetpack, extra):
    jetson = find_jetson(jetson_tree(tmp_path, l4t))
    assert (jetson.jetpack, jetson.extra) == (jetpack, extra)


@pytest.mark.parametrize(
    ("modes", "fastest"),
    [
        (AGX_MODES, 0),
        (NANO_MODES, 0),
        (NANO_SUPER_MODES, 2),
        ({"7W": 6, "15W": 6, "10W": 6}, 1),
        ({"MAXN": 4, "25W": 8}, 1),
    ],
)
def test_the_fastest_mode_is_read_from_the_boards_own_table_and_keeps_all_cores_on(tmp_path, modes, fastest):
    assert find_jetson(jetson_tree(tmp_path, modes=modes)).fastest_mode.command == f"sudo nvpmodel -m {fastest}"
