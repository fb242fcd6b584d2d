"""Say when the objects in view of any camera change, and when a camera goes down.

python examples/cameras.py gate.edgekit cameras.txt

cameras.txt has a line such as `door = rtsp://admin:secret@192.0.2.7/stream` for each, so no password is in `ps`.
"""

import sys
from collections import Counter

import edgekit


def main(model: str, *sources: str) -> None:
    in_view: dict[str, Counter[str]] = {}
    with edgekit.Detector(model) as detector:
        try:
            for event in detector.watch(sources):
                if event.detections is None:
                    in_view.pop(event.camera, None)  # unknown, which is not the same as empty
                    print(f"{event.camera} is down. {event.outage}", flush=True)
                elif (objects := Counter(event.detections.labels)) != in_view.get(event.camera):
                    in_view[event.camera] = objects
                    print(f"{event.camera} sees {dict(objects)}, {event.age * 1000:.0f} ms ago", flush=True)
        except KeyboardInterrupt:
            pass
        for name, camera in detector.health().cameras.items():
            print(f"{name}: {camera.frames} frames, {camera.dropped} dropped, {camera.outages} outages")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except edgekit.EdgekitError as error:
        sys.exit(str(error))
