"""A Jetson's files, written from their documented formats. No real board has been read."""

AGX_RAILS = {"1-0040": ["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"], "1-0041": ["NC", "VDDQ_VDD2_1V8AO", "NC"]}
NANO_RAILS = {"1-0040": ["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"]}
# The cores that each power mode keeps on, in the order of the modes' ids.
AGX_MODES = {"MAXN": 12, "MODE_15W": 4, "MODE_30W": 8, "MODE_50W": 12}
NANO_MODES = {"15W": 6, "7W": 4}
NANO_SUPER_MODES = {"15W": 6, "25W": 6, "MAXN_SUPER": 6, "7W": 4}


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return root


def package(name, version, status="install ok installed"):
    return f"Package: {name}\nStatus: {status}\nArchitecture: arm64\nVersion: {version}\n\n"


def nvpmodel_conf(modes):
    lines = ["# < POWER_MODEL ID=9 NAME=MAXN >", "< PARAM TYPE=FILE NAME=CPU_ONLINE >", "CORE_0 /sys/cpu0/online"]
    for number, (name, online) in enumerate(modes.items()):
        lines.append(f"< POWER_MODEL ID={number} NAME={name} >")
        lines += [f"CPU_ONLINE CORE_{core} {int(core < online)}" for core in range(max(modes.values()))]
        lines += ["# CPU_ONLINE CORE_1 0", "TPC_POWER_GATING TPC_PG_MASK 0"]
    return "\n".join([*lines, "< PM_CONFIG DEFAULT=0 >\n"])


def switch_cores_off(root, online, present=12):
    """A core that is off keeps its clock limits and loses its topology."""
    lists = {"possible": present, "present": present, "online": online}
    files = {name: f"0-{count - 1}\n" for name, count in lists.items()}
    for core in range(present):
        files[f"cpu{core}/cpufreq/cpuinfo_min_freq"] = "115200\n"
        files[f"cpu{core}/cpufreq/cpuinfo_max_freq"] = "2201600\n"
    for core in range(online):
        files[f"cpu{core}/topology/physical_package_id"] = "0\n"
        files[f"cpu{core}/topology/cluster_cpus_list"] = files["online"]
    write(root / "sys/devices/system/cpu", files)
    return root


def jetson_tree(root, l4t="36.4.3", kernel_l4t=None, mode=0, modes=AGX_MODES, rails=AGX_RAILS):
    release, revision = l4t.split(".", 1)
    files = {
        "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
        "etc/nv_tegra_release": f"# R{release} (release), REVISION: {revision}, GCID: 1\n# KERNEL_VARIANT: oot\n",
        "etc/nvpmodel.conf": nvpmodel_conf(modes),
        "var/lib/nvpmodel/status": f"pmode:{mode:04}",
        "var/lib/dpkg/status": package("nvidia-l4t-core", f"{l4t}-20250107174145")
        + package("nvidia-l4t-kernel", f"5.15.148-tegra-{kernel_l4t or l4t}-20250107174145", "hold ok installed")
        + package("nvidia-l4t-old", "35.1.0-20220825113828", "deinstall ok config-files"),
        "usr/lib/aarch64-linux-gnu/gstreamer-1.0/libgstnvvideo4linux2.so": "",
        "sys/class/devfreq/17000000.gpu/min_freq": "306000000\n",
        "sys/class/devfreq/17000000.gpu/max_freq": "1300500000\n",
        "sys/class/thermal/thermal_zone0/temp": "51250\n",
        "sys/class/thermal/thermal_zone1/temp": "-256000\n",
        "sys/class/thermal/cooling_device0/type": "pwm-fan\n",
        "sys/class/thermal/cooling_device0/cur_state": "2\n",
        "sys/class/thermal/cooling_device1/type": "devfreq-17000000.gpu\n",
        "sys/class/thermal/cooling_device1/cur_state": "0\n",
        "sys/class/hwmon/hwmon3/oc3_event_cnt": "194\n",
    }
    for number, (chip, labels) in enumerate(rails.items()):
        folder = f"sys/bus/i2c/drivers/ina3221/{chip}/hwmon/hwmon{number + 1}"
        files[f"{folder}/in7_label"] = "sum of shunt voltages\n"
        for channel, label in enumerate(labels, 1):
            files[f"{folder}/in{channel}_label"] = f"{label}\n"
            files[f"{folder}/in{channel}_input"] = "5000\n"
            files[f"{folder}/curr{channel}_input"] = f"{1200 // channel}\n"
    return write(root, files)
