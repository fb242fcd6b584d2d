"""What the public runners give for each bundle. The first release's code runs this file too."""

import numpy as np

import edgekit

DETECTORS = ("int8", "fp32", "decode", "masks", "keypoints", "angle")
BUNDLES = (*DETECTORS, "segment", "enhance", "tensor")
FIELDS = ("xyxy", "confidence", "class_id", "names", "labels", "truncated", "mask", "keypoints", "xyxyxyxy", "centroid")


def decode(outputs):
    (table,) = outputs.values()
    centres, sizes, scores = np.split(table.T, [2, 4], axis=1)
    return np.hstack([centres - sizes / 2, centres + sizes / 2]), scores


def fields_of(found, prefix=""):
    assert len(found)
    fields = {name: getattr(found, name) for name in FIELDS}
    if (masks := found.compact_mask) is not None:
        fields |= {"crop": masks.crop(0), "bounds": masks.bounds(0), "run_lengths": str(masks.run_lengths(0))}
    return {prefix + name: np.asarray(value) for name, value in fields.items() if value is not None}


def results_of(bundle, frame):
    if bundle.name == "tensor":
        with edgekit.Engine(bundle, device="cpu") as engine:
            return engine(state=np.float32(frame[0, :4].T), steps=np.int64([[1], [2], [3]]))
    if bundle.name == "enhance":
        with edgekit.Enhancer(bundle, device="cpu") as enhancer:
            return {"image": enhancer(frame // 4)}
    if bundle.name == "segment":
        with edgekit.Segmenter(bundle, device="cpu") as segmenter:
            maps = segmenter(frame)
        views = {"class_map": maps.class_map, "soft_mask": maps.soft_mask, "mask": maps.mask}
        return dict(maps) | views | fields_of(maps.targets(max_det=5), "targets.")
    with edgekit.Detector(bundle, device="cpu", decode=decode if bundle.name == "decode" else None) as detector:
        return fields_of(detector(frame))
