"""What a test can make go wrong with a graph."""

import os
import signal
import time

from tensorrt._common import ILogger, Refusal, warn
from tests.support.orin import state


def fault_of(graph):
    faults = state.settings()["faults"]
    return faults.get(graph, faults.get("*"))


def at_build(graph, has_half_scales):
    match fault_of(graph):
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "killed once" if sum(build["graph"] == graph for build in state.noted("build")) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        case "aborts":
            os.write(2, b"last words\n")
            os.abort()
        case "out of memory":
            warn("Error Code 9: A tactic is skipped after an exception.", ILogger.Severity.ERROR)
            raise Refusal("Error Code 2: OutOfMemory (Requested size was 1073741824 bytes)")
        case "refused":
            raise Refusal("Could not find any implementation for a node")
        case "refuses FP16 scales" if has_half_scales:  # as reported of 10.16 on an Orin
            raise Refusal("Could not infer output types for operation: dequantize")
        case "warns":
            for tactic in range(30):
                warn(f"Device memory is insufficient to use a tactic. It is {tactic:#x}, and needs {tactic + 1} MB.")
            warn("A weight was clipped.")


def at_run(fault, outputs):
    """The fault is the one that held when the engine was built. "unlisted" hides its plugins from the inspector."""
    if fault == "slow":
        time.sleep(0.02)
    return {name: tensor[..., ::-1] for name, tensor in outputs.items()} if fault == "wrong" else outputs
