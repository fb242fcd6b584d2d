"""One run of `edgekit detect`: each source's frames, printed and saved."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

from edgekit.api.detector import Detector
from edgekit.cli import console
from edgekit.errors import InputError
from edgekit.progress import Progress
from edgekit.runtime.streaming import detect_each
from edgekit.tasks.detection.detections import Detections
from edgekit.tasks.detection.drawing import draw
from edgekit.video.saving import Saver, UnsavedError
from edgekit.video.sources import Source, by_name, read_frames


class Run:
    def __init__(
        self, detector: Detector, options: dict[str, Any], saver: Saver | None, as_json: bool, progress: Progress
    ) -> None:
        self._detector, self._options, self._saver = detector, options, saver
        self._as_json, self._progress = as_json, progress
        self._frames = self.failures = 0
        self._start = time.perf_counter()

    def through(self, sources: Sequence[Source], **watching: Any) -> None:
        """The files one after another, and then all the cameras at once, for they never end."""
        for moving, group in groupby((one for one in sources if not one.live), lambda source: source.moving):
            if moving:
                for video in group:
                    self._watch([video], watching)
            else:
                self._images(list(group))
        if cameras := [source for source in sources if source.live]:
            self._watch(cameras, watching)

    def summarise(self, folder: Path | None) -> None:
        if self._frames:
            pace = f"{self._frames} frame{'s' * (self._frames > 1)} in {time.perf_counter() - self._start:.2f} s"
            dropped = sum(camera.dropped for camera in self._detector.health().cameras.values())
            losses, place = f", {dropped} dropped" if dropped else "", f", saved in {folder}" if folder else ""
            console.note(f"{pace} on {self._detector.device}{losses}{place}")

    def _images(self, images: Sequence[Source]) -> None:
        scaling = self._detector.bundle.manifest.spec.scaling
        with closing(read_frames(images, self._unreadable, scaling)) as frames:
            results = detect_each(self._detector, frames, lambda frame: frame.pixels, **self._options)
            for done, ((source, pixels), found) in enumerate(results, 1):
                self._print(source.name or str(source.location), None, found)
                self._progress("Images", done, len(images))
                if self._saver:
                    self._save(self._saver.save_image, source.short_name, draw(pixels, found))

    def _watch(self, sources: Sequence[Source], watching: dict[str, Any]) -> None:
        named = by_name(sources)
        short_names = {name: source.short_name for name, source in zip(named, sources, strict=True)}
        live, down, done, total = sources[0].live, set(), 0, 0
        unsaved: set[str] = set()
        with self._detector.watch(named, **self._options, **watching) as events:
            for event in events:
                name, found, picture = event.camera, event.detections, event.picture
                if found is None or picture is None:
                    if not live:
                        self._unreadable(event.outage)
                        continue
                    down.add(name)
                    if not done and len(down) == len(named):  # more likely a mistake than an outage
                        raise InputError(f"{name} gives no video. {event.outage}")
                    console.note(f"{name} is down, and is tried again. {event.outage}", "yellow")
                    continue
                if name in down:
                    down.remove(name)
                    console.note(f"{name} is back.")
                if not done:
                    total = self._detector.health().cameras[name].total or 0
                done += 1
                self._print(name, event.number, found, **({"age": round(event.age, 3)} if live else {}))
                self._progress("Cameras" if live else name, done, total and max(total, done))
                if self._saver and name not in unsaved:
                    drawn = draw(picture.to_bgr(), found)
                    if not self._save(self._saver.save_frame, name, short_names[name], drawn, picture.time):
                        unsaved.add(name)
        if self._saver:
            self._saver.close()

    def _save(self, save: Callable[..., None], *arguments: Any) -> bool:
        """A fault of this one result lets the others go on."""
        try:
            save(*arguments)
        except UnsavedError as error:
            self._unreadable(error)
            return False
        return True

    def _unreadable(self, reason: object) -> None:
        self.failures += 1
        console.note(console.plain(reason), "yellow")

    def _print(self, source: str, number: int | None, found: Detections, **extra: float) -> None:
        self._frames += 1
        if self._as_json:
            record = {"source": source, "frame": number or 0, "detections": _records(found), **extra}
            console.print_json(record | {"truncated": True} if found.truncated else record)
            return
        place = source if number is None else f"{source} frame {number}"
        objects = ", ".join(f"{count} {name}" for name, count in Counter(found.labels).most_common()) or "nothing"
        console.say(f"{place}: {objects}" + (" (more were found: raise --max-det)" if found.truncated else ""))


def _records(found: Detections) -> list[dict[str, Any]]:
    boxes, scores = found.xyxy.astype(float).round(3).tolist(), found.confidence.astype(float).round(6).tolist()
    records = [
        {"xyxy": box, "confidence": confidence, "class_id": class_id, "name": found.names[class_id]}
        for box, confidence, class_id in zip(boxes, scores, found.class_id.tolist(), strict=True)
    ]
    for row, record in enumerate(records):
        for name in ("keypoints", "xyxyxyxy"):
            if (column := getattr(found, name)) is not None:
                record[name] = column[row].astype(float).round(3).tolist()
        if found.compact_mask is not None:
            record["mask"] = found.compact_mask.run_lengths(row)
    return records
