"""Folding constants and batch norms with onnxsim, in a child process because it has been known to crash."""

import signal
import subprocess
import sys
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import onnx

from edgekit.bundle.writer import removed_afterwards
from edgekit.compiler import fusion, legacy
from edgekit.compiler.memory import reclaim
from edgekit.compiler.network import Network
from edgekit.compiler.spool import storing
from edgekit.compiler.weights import weight_bytes
from edgekit.device.children import child_environment
from edgekit.errors import ModelError

# Not multiprocessing, which would run the user's script again. Given a path, onnxsim makes the fewest copies.
_CHILD = """
import sys
sys.modules["torch"] = None  # onnxsim would import it, which takes 200 MB, and does not need it for this
import onnx, onnxsim
onnx.save(onnxsim.simplify(sys.argv[1])[0], sys.argv[1])
"""


def simplify(network: Network) -> Network:
    folder = Path(tempfile.gettempdir(), f"edgekit-{uuid.uuid4().hex}")
    with removed_afterwards(folder):
        path = folder / "model.onnx"
        with storing():
            folder.mkdir(mode=0o700)
            onnx.save(network.proto, path)
        reclaim(weight_bytes(network.proto))
        command = [sys.executable, "-c", _CHILD, str(path)]
        environment = child_environment() | {"TMPDIR": str(folder)}
        child = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace", check=False
        )
        if child.returncode < 0:
            raise ModelError(f"onnxsim crashed ({signal.strsignal(-child.returncode)})")
        if child.returncode:
            raise ModelError(f"onnxsim failed: {child.stderr.strip().rpartition(chr(10))[2]}")
        return replace(network, model=legacy.finish(legacy.edit(fusion.attach_bodies(onnx.load(path)))))
