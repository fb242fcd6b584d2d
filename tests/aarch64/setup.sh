#!/usr/bin/env bash
# Usage: setup.sh FOLDER
# Makes an emulated Orin processor with JetPack 6's Python and OpenCV, and without edgekit. It needs an x86-64 machine
# with micromamba, pip and Debian's g++-aarch64-linux-gnu, and changes nothing outside FOLDER.
#
#   FOLDER/python                      starts Python 3.10 on a Cortex-A78AE; its child processes are emulated too
#   ORIN_ROOT=TREE FOLDER/python       files under TREE take the place of this machine's, those of /sys included
#   QEMU_UNAME=NAME FOLDER/python      names the kernel
set -euo pipefail
for tool in micromamba aarch64-linux-gnu-g++; do
  command -v $tool >/dev/null || { echo "The emulated Orin needs $tool, which is not installed." >&2; exit 1; }
done
folder=$(realpath --canonicalize-missing "$1")
mkdir -p "$folder/tools"

# Debian 12's QEMU does not know this processor.
micromamba create --yes --quiet --channel conda-forge --prefix "$folder/qemu" qemu-execve-aarch64
CONDA_OVERRIDE_GLIBC=2.35 micromamba create --yes --quiet --channel conda-forge --prefix "$folder/usr" \
  --platform linux-aarch64 --no-pyc python=3.10 pip

# The tests compile CUDA kernels for the processor that they run on. Like JetPack 6's compiler, this one is before 13.
ln -sf "$(command -v aarch64-linux-gnu-g++)" "$folder/tools/g++"

# Python takes its own path from -0, so it starts its children through this script. The C library is the compiler's.
libraries=/usr/aarch64-linux-gnu/lib
cat >"$folder/usr/bin/emulated-python" <<SCRIPT
#!/bin/sh
export PATH="$folder/tools:\$PATH" PYTHONPYCACHEPREFIX="$folder/bytecode"
unset PYTHONDONTWRITEBYTECODE
exec "$folder/qemu/bin/qemu-execve-aarch64" -cpu cortex-a78ae -L "\${ORIN_ROOT:-$folder/root}" \\
  -0 "$folder/usr/bin/emulated-python" "$folder/usr/bin/python3.10" "\$@"
SCRIPT
chmod +x "$folder/usr/bin/emulated-python"
ln -sf usr/bin/emulated-python "$folder/python"
mkdir -p "$folder/root"
ln -sfn "$libraries" "$folder/root/lib"

# A stand-in for JetPack's OpenCV: the same version, and likewise unknown to pip.
"${PYTHON:-python3}" -m pip install --quiet --no-deps --no-compile --upgrade --target "$folder/opencv" \
  --python-version 3.10 --platform manylinux2014_aarch64 --only-binary :all: "opencv-python-headless==4.8.*"
rm -r "$folder"/opencv/*.dist-info
echo "$folder/opencv" >"$folder/usr/lib/python3.10/site-packages/opencv.pth"
