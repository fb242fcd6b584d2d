"""Whole studies on real models. With -s they print the figures that the docs give."""

import json
import shutil

import cv2
import numpy as np
import pytest

import edgekit
from edgekit import graphs
from edgekit.backends.onnx_runtime import Session
from edgekit.backends.tensorrt.builder import build_plan
from edgekit.backends.tensorrt.library import installed_module
from edgekit.compiler.fp16 import with_half_rounding
from edgekit.compiler.network import Network
from edgekit.defaults import DEFAULT_MAX_DROP
from edgekit.evaluation.targets import count, pair_masks, score_targets
from edgekit.media.images import find_images, read_image
from edgekit.tasks.registry import task_for
from edgekit.tasks.task import CallOptions
from tests.support import task_toys as toys
from tests.support.cli import run_cli

pytestmark = pytest.mark.slow

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def as_on_a_gpu(bundle, precision):
    """The FP16-typed graph of this precision, with real half rounding. It must build."""
    graph = next(one for one in bundle.manifest.graphs if one.precision == precision and not one.plugins)
    assert not graph.weakly_typed
    if installed_module():
        assert build_plan(bundle.read(graph.file))
    return with_half_rounding(Network(graphs.parse(bundle.read(graph.file)), bundle.manifest.spec))


def counted(network, pairs):
    counts = []
    for image, label in pairs:
        frame = read_image(image, network.spec.scaling)
        size = frame.shape[1::-1]
        found = task_for(network.spec).postprocess(network.run([frame]), CallOptions(), size).mask
        counts.append(count(cv2.resize(cv2.imread(str(label), 0), size) > 127, found))
    return counts


def test_lw_irstnet_keeps_its_iou_and_every_target(data, tmp_path):
    """Calibrated on every other image, since there are no others."""
    images, masks = data / "thermal/images", data / "thermal/masks"
    pairs = pair_masks(images, masks)
    (tmp_path / "calib").mkdir()
    for image, _ in pairs[::2]:
        shutil.copy(image, tmp_path / "calib")
    options = {"task": "segment", "mean": MEAN, "std": STD, "build": False}
    bundle = edgekit.convert(data / "thermal/lw-irstnet.onnx", tmp_path / "int8", "int8", tmp_path / "calib", **options)
    half, int8 = (counted(as_on_a_gpu(bundle, precision), pairs) for precision in ("fp16", "int8"))
    on_the_cpu = json.loads(run_cli("eval", bundle.path, "--images", images, "--masks", masks, "--json")[1])
    print(bundle.manifest.report["int8_rows"], on_the_cpu, sep="\n")
    print(*map(score_targets, (half, int8, half[1::2], int8[1::2])), sep="\n")
    assert score_targets(half).iou == pytest.approx(0.679, abs=0.005)
    assert (score_targets(int8).iou, on_the_cpu["iou"]) == pytest.approx((0.679, 0.679), abs=0.02)
    assert all(ours.detected >= theirs.detected for ours, theirs in zip(int8, half, strict=True))
    assert on_the_cpu["detected"] >= score_targets(half).detected


def test_stnet_runs_the_same_way(tmp_path):
    """The reduced STNet, trained here on generated 16-bit frames."""
    torch = pytest.importorskip("torch")
    from engines.catalogue import DESIGNS

    torch.manual_seed(0)
    model = DESIGNS["stnet-reduced"].build(1)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(150):
        counts, masks = (
            np.stack(part) for part in zip(*(toys.night_sky(4 * step + row, 64) for row in range(4)), strict=True)
        )
        frames = torch.tensor((counts - 7000.0) / 1000).float()[:, None].expand(-1, 3, -1, -1)
        optimiser.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            model(frames), torch.tensor(masks).float()[:, None]
        ).backward()
        optimiser.step()
    source = edgekit.export(model, frames[:1].contiguous(), tmp_path / "stnet.onnx")
    for folder, seeds in (("calib", range(1000, 1048)), ("images", range(2000, 2040))):
        for name in (folder, f"{folder}-masks"):
            (tmp_path / name).mkdir()
        for seed in seeds:
            counts, mask = toys.night_sky(seed, 64)
            cv2.imwrite(str(tmp_path / folder / f"{seed}.png"), counts)
            cv2.imwrite(str(tmp_path / f"{folder}-masks" / f"{seed}.png"), mask * np.uint8(255))
    options = {"task": "segment", "thermal": (7000, 8000), "build": False}
    bundle = edgekit.convert(source, tmp_path / "int8", "int8", tmp_path / "calib", **options)
    pairs = pair_masks(tmp_path / "images", tmp_path / "images-masks")
    half, int8 = (score_targets(counted(as_on_a_gpu(bundle, precision), pairs)) for precision in ("fp16", "int8"))
    print(bundle.manifest.report["int8_rows"], half, int8, sep="\n")
    assert half.iou > 0.8
    assert (int8.iou, int8.detected) == (pytest.approx(half.iou, abs=0.02), half.detected)


def pixel_values(paths):
    crops = []
    for image in map(read_image, paths):
        side = min(image.shape[:2])
        top, left = ((length - side) // 2 for length in image.shape[:2])
        crops.append(
            cv2.resize(image[top : top + side, left : left + side, ::-1], (224, 224), interpolation=cv2.INTER_AREA)
        )
    return ((np.stack(crops) / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.parametrize(("repo", "samples"), [("timm/resnet18.a1_in1k", 64), ("facebook/dinov2-small", 33)])
def test_hub_models_run_through_an_engine(data, tmp_path, repo, samples):
    pytest.importorskip("transformers")
    pytest.importorskip("timm")
    np.savez(tmp_path / "calib.npz", pixel_values(find_images(data / "coco/calib")[:samples]))
    options = {"task": "tensor", "build": False}
    bundle = edgekit.convert(f"hf://{repo}", tmp_path / "int8", "int8", tmp_path / "calib.npz", **options)
    print(*bundle.manifest.report["notes"], *bundle.manifest.report["int8_rows"], sep="\n")
    unseen = pixel_values(find_images(data / "coco/val")[:24])
    source = Session(bundle.read("fp32.onnx"))
    expected = [source.run({"pixel_values": row[None]}) for row in unseen]
    with edgekit.Engine(bundle, "cpu") as engine:
        assert engine.precision == "int8"
        found = {"int8 through Engine": engine(unseen)}
    for precision in ("fp16", "int8"):
        runs = list(map(as_on_a_gpu(bundle, precision).run, unseen[:, None]))
        found[f"{precision} with half rounding"] = {name: np.stack([run[name] for run in runs]) for name in runs[0]}
    for variant, outputs in found.items():
        for name, rows in outputs.items():
            ours, theirs = rows.reshape(len(unseen), -1), np.stack([run[name].ravel() for run in expected])
            error = 100 * np.square(ours - theirs).mean() / theirs.var()
            cosine = np.mean((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1))
            same = (ours.argmax(1) == theirs.argmax(1)).sum()
            print(f"{variant}, {name}: {error:.4f} points, cosine {cosine:.6f}, same largest element in {same}")
            assert error < (0.01 if variant.startswith("fp16") else 1.5 * DEFAULT_MAX_DROP)
