"""Folding constants and batch norms with onnxsim, in a child process because it has been known to crash."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile

import onnx

from edgekit.compiler import fusion, graphs
from edgekit.compiler.network import Network
from edgekit.errors import ModelError

# Not multiprocessing, which would run the user's script again.
_CHILD = """
import sys, onnx, onnxsim
model = onnxsim.simplify(onnx.load_model_from_string(sys.stdin.buffer.read()))[0]
with open(int(sys.argv[1]), "wb") as result:
    result.write(model.SerializeToString())
"""


def simplify(network: Network) -> Network:
    return replace(network, model=graphs.finish(graphs.edit(fusion.attach_bodies(_simplified(network.model)))))


def _simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    # The child must find the same packages, however this process came by them.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    # Files with no name, so that a killed conversion leaves nothing behind.
    with TemporaryFile() as source, TemporaryFile() as result:
        source.write(model.SerializeToString())
        source.seek(0)
        child = subprocess.run(
            [sys.executable, "-c", _CHILD, str(result.fileno())],
            stdin=source,
            pass_fds=[result.fileno()],
            cwd=os.sep,  # Python would import from the user's folder
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        if child.returncode < 0:
            raise ModelError(f"onnxsim crashed ({signal.strsignal(-child.returncode)})")
        if child.returncode:
            raise ModelError(f"onnxsim failed: {child.stderr.strip().rpartition(chr(10))[2]}")
        result.seek(0)
        return onnx.load_model_from_string(result.read())
