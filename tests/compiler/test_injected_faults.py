"""Faults for those of convert's checks that the tests of their own modules do not make fail."""

from dataclasses import replace

import numpy as np
import pytest

import edgekit
from edgekit import graphs, sample
from edgekit.bundle import DenseOutput, Extras, Map, ModelSpec, Recipe, Span
from edgekit.compare.comparison import Budget
from edgekit.compiler.analysers import detection_analyser
from edgekit.compiler.fp16 import validation
from edgekit.compiler.int8 import ptq
from edgekit.compiler.network import Analysis, Results
from edgekit.compiler.options import ConvertOptions
from edgekit.compiler.passes import class_pruning, frame, order
from edgekit.compiler.passes.rewriting import PassBugError, Rewriter
from edgekit.compiler.selftest_builder import SelfTestBuilder
from edgekit.errors import ModelError, VerificationError
from edgekit.progress import silent
from edgekit.tasks.registry import task_for
from tests.compiler.passes.test_frame import WIDE, sources, with_head  # noqa: F401
from tests.support.nets import FRAMES, detector, weights

pytestmark = pytest.mark.usefixtures("simplifier_in_process")

SCENES = [[sample.scene(seed).image] for seed in range(1, 5)]


def network_of(bundle, file="fp32.onnx"):
    return replace(detector(), model=graphs.parse(bundle.read(file)), spec=bundle.manifest.spec)


def test_a_source_that_gives_nan_is_refused_before_any_rewrite():
    with pytest.raises(ModelError, match="fails before any change"):
        order.start(Analysis(detector("y = Sqrt(x)"), ()), False, (), ConvertOptions())


def test_a_rewrite_whose_spec_does_not_fit_its_graph_is_a_bug():
    rewriter = Rewriter(FRAMES, Results.of(detector(), FRAMES))
    with pytest.raises(PassBugError, match="the head reads channels 0 to 4"):
        rewriter.apply("faulty", lambda network: with_head(network, ("a", "b", "c", "d"), classes=4), check=None)


def test_outputs_of_another_shape_fail_a_comparison():
    before, after = (Results.of(detector(size=size), FRAMES) for size in ((64, 64), (64, 32)))
    assert "its outputs are {" in before.compare(after).cause


def with_keypoints(channel):
    network = detector()
    level = replace(network.spec.head.levels[0], extra=Span("boxes", channel))
    return with_head(network, levels=(level,), extras=Extras("keypoints", 2))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (detector(), detector(box_weights=weights(4, 8, 1, 1)), "boxes or scores"),
        (with_keypoints(0), with_keypoints(2), "1 keypoints"),
    ],
    ids=["boxes", "keypoints"],
)
def test_pruning_that_changes_more_than_the_classes_fails(before, after, cause):
    reference, ids = Results.of(before, FRAMES), [0, 2]
    class_pruning.check_kept(reference, Results.of(class_pruning.keep_classes(before, ids), FRAMES), ids)
    with pytest.raises(VerificationError, match=f"it changes (the )?{cause}"):
        class_pruning.check_kept(reference, Results.of(class_pruning.keep_classes(after, ids), FRAMES), ids)


def test_convert_stops_if_it_prunes_the_wrong_classes(tmp_path, monkeypatch):
    keep = class_pruning.keep_classes
    monkeypatch.delenv("EDGEKIT_STRICT")
    monkeypatch.setattr(class_pruning, "keep_classes", lambda network, ids: keep(network, [1]))
    with pytest.raises(VerificationError, match="cannot be pruned: it changes"):
        edgekit.convert(sample.MODEL, tmp_path / "b", classes=[0], build=False)


def test_a_resize_that_keeps_every_cell_and_loses_the_detections_fails(sample_bundle):
    before = network_of(sample_bundle)
    after = frame.fit_frame(before, WIDE)
    frame.check_fitted(before, after, SCENES)
    with pytest.raises(VerificationError, match="detections differ"):
        frame.check_fitted(before, with_head(after, iou=None), SCENES)


def test_a_free_size_export_with_another_head_at_the_fitted_size_keeps_its_size(sources, tmp_path, monkeypatch):  # noqa: F811
    cut_at_head = detection_analyser.cut_at_head

    def one_class_less_when_fitted(trace, size, *others):
        cut = cut_at_head(trace, size, *others)
        return replace(cut, classes=cut.classes - (size[0] != size[1]))

    monkeypatch.setattr(detection_analyser, "cut_at_head", one_class_less_when_fitted)
    bundle = edgekit.convert(
        sources["export_at_fitted_size"], tmp_path / "b", "fp32", frame=WIDE, size=320, build=False
    )
    assert bundle.manifest.spec.frame is None
    assert "has another head at 320x192" in str(bundle.manifest.report["dropped"])


def test_an_fp16_graph_with_right_outputs_and_other_detections_fails(sample_bundle, monkeypatch):
    source = network_of(sample_bundle)
    frames = validation.ValidationSet.gather(source, SCENES)
    monkeypatch.setattr(validation, "with_half_rounding", lambda _: with_head(source, cell_offset=3))
    with pytest.raises(VerificationError, match="detections differ"):
        validation.checked_half(source, frames, silent)


@pytest.mark.slow
def test_an_int8_bundle_leaves_out_the_variants_that_fail_their_checks(tmp_path, monkeypatch):
    sample.save_scenes(tmp_path / "frames", 320, 192)
    for file in sorted((tmp_path / "frames").iterdir())[12:]:
        file.unlink()
    rounding, ranges = validation.with_half_rounding, ptq.implicit_ranges
    monkeypatch.setattr(validation, "with_half_rounding", lambda network: with_head(rounding(network), cell_offset=3))
    monkeypatch.setattr(ptq, "implicit_ranges", lambda *given: {key: 1e4 * one for key, one in ranges(*given).items()})
    bundle = edgekit.convert(sample.MODEL, tmp_path / "b", "int8", tmp_path / "frames", max_drop=10, dla=0, build=False)
    assert [(graph.precision, graph.weakly_typed) for graph in bundle.manifest.graphs] == [
        ("int8", True),
        ("fp32", False),
    ]
    for told in ("FP16-typed Q/DQ graph is left out", "FP16-typed fallback graph is left out", "loses too much"):
        assert told in " ".join(bundle.manifest.report["notes"])


def test_no_self_test_is_made_of_nan():
    builder = SelfTestBuilder(detector().spec, FRAMES)
    builder.add(["model.onnx"], "float", detector("y = Sqrt(x)"))
    with pytest.raises(VerificationError, match="no self-test can be made"):
        builder.build()


def test_invented_targets_in_a_mask_fail_although_the_overlap_hides_them():
    spec = ModelSpec((Recipe("image", 200, 200),), DenseOutput((Map("out", "mask", 1, 200, 200),)))
    comparator, budget = task_for(spec).comparator, Budget(50)
    ours = np.zeros((1, 200, 200), np.float32)
    ours[0, :100] = 1
    theirs = ours.copy()
    theirs[0, 150, ::50] = 1
    estimate = comparator.estimate_loss(*([comparator.digest({"out": one}, budget)] for one in (ours, theirs)), budget)
    assert [check.text for check in estimate.failures] == ["4 of 5 new"]
