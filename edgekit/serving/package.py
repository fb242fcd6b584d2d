"""From a bundle to a checked package."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import Bundle, GraphVariant, ModelSpec
from edgekit.bundle.spec import RUNNERS
from edgekit.bundle.writer import publishing, writing
from edgekit.compare.selftest import SelfTest
from edgekit.compiler.legacy import at_least_opset
from edgekit.compiler.network import Network
from edgekit.errors import BundleError, InputError, VerificationError
from edgekit.runtime.preprocess import feed_of
from edgekit.serving import configs
from edgekit.serving.model import BOXES, CLASSES, INPUT, SCORES, self_contained
from edgekit.tasks.detection.postprocess import postprocess
from edgekit.tasks.task import CallOptions

_OPSET = 13
_CHECKED_ROWS = 20


def package(bundle: Bundle, target: str, output: Path, conf: float = 0.25) -> GraphVariant:
    """Write a new folder, and return the graph that went into it."""
    spec = bundle.manifest.spec
    if target not in ("triton", "deepstream"):
        raise InputError(f"--for {target} is not known. Use triton or deepstream.")
    if spec.task != "detect":
        raise InputError(
            f"Only a detector can be packaged. Run this bundle with edgekit.{RUNNERS[spec.task]}, or serve its"
            f" {bundle.manifest.graphs[0].file} as it is."
        )
    if not spec.head or len(spec.recipes) > 1:
        raise InputError("Only a detector with one image input and a recognised head can be packaged. Use Detector.")
    if spec.head.oriented:
        raise InputError("A package gives only upright boxes, and this model's are oriented. Use Detector.")
    with writing(output):
        taken = output.exists() and not (output.is_dir() and not any(output.iterdir()))
    if taken:
        raise BundleError(f"{output} exists, so it is left alone. Choose another output path, or delete it yourself.")
    # Neither server runs Q/DQ fast in all of its versions, and neither would test the result.
    usable = [graph for graph in bundle.manifest.graphs if graph.gpu and not graph.plugins]
    graph = min(usable, key=lambda graph: graph.precision == "int8")
    network = at_least_opset(onnx.load_from_string(bundle.read(graph.file)), _OPSET)
    candidates = self_contained(network, spec, None)
    _check(candidates, Network(network, spec), SelfTest.read(bundle))
    if target == "triton":
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", bundle.path.stem)
        files = configs.triton_files(name, self_contained(network, spec, conf), spec)
    else:
        files = configs.deepstream_files(candidates, spec, graph, conf)
    with publishing(output) as draft, writing(output):
        for path, content in files.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_bytes(content)
    return graph


def run_package(session: Session, spec: ModelSpec, image: NDArray[np.uint8]) -> tuple[NDArray[Any], ...]:
    """One image's scores, class ids, and corners in network pixels, as a client would get them."""
    recipe = spec.recipes[0]
    raw = replace(recipe, input=INPUT, mean=(0.0,) * recipe.channels, std=(1.0,) * recipe.channels, layout="nchw")
    outputs = session.run({INPUT: feed_of([image], [raw])[INPUT].repeat(session.fixed_batch or 1, axis=0)})
    corners = outputs[BOXES][0][:, [1, 0, 3, 2]] * ((recipe.width, recipe.height) * 2)
    return outputs[SCORES][0], outputs[CLASSES][0].astype(np.int64), corners


def _check(model: onnx.ModelProto, network: Network, self_test: SelfTest) -> None:
    """Each of the runtime's best candidates, however weak, must be among the package's rows."""
    session = Session(model.SerializeToString())
    for images in self_test.images:
        scores, class_id, corners = run_package(session, network.spec, images[0])
        options = CallOptions(conf=0, max_det=_CHECKED_ROWS, suppress=False)
        expected = postprocess(network.run(images), network.spec, options)
        alike = (expected.class_id[:, None] == class_id) & (np.abs(expected.confidence[:, None] - scores) <= 0.01)
        alike &= np.abs(expected.xyxy[:, None] - corners).max(axis=2) <= 1
        if not alike.any(axis=1)[expected.confidence > scores[-1] + 1e-4].all():
            raise VerificationError("The packaged model does not give the bundle's boxes. Report this, with the model.")
