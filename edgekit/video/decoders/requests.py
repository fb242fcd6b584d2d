"""What a decoder process is asked to open."""

from pathlib import Path
from typing import Any

from edgekit.media.cameras import Camera

Request = dict[str, Any]

_NVMM = "video/x-raw(memory:NVMM)"
_FFMPEG_FORMATS = {"mjpeg": "mjpeg", "y16": "gray16le"}
_GSTREAMER_FORMATS = {None: "video/x-raw", "mjpeg": "image/jpeg", "y16": "video/x-raw,format=GRAY16_LE"}
# Over UDP a burst of traffic loses packets, and the picture is wrong until the next key frame.
_FFMPEG_RTSP = {"rtsp_transport": "tcp", "allowed_media_types": "video", "analyzeduration": "1", "fpsprobesize": "0"}
# Compressed data is never dropped, for later frames are built on it. The queue's level tells how late decoding is.
_GSTREAMER_RTSP = (
    "rtspsrc name=source protocols=tcp latency=0 ! application/x-rtp,media=video"
    " ! queue name=backlog max-size-buffers=0 max-size-time=0 max-size-bytes=0"
)


def for_ffmpeg(camera: Camera) -> Request:
    if camera.kind == "rtsp":
        return {"target": camera.target, "layout": "rtsp", "options": _FFMPEG_RTSP}
    options = {
        "video_size": camera.size and "{}x{}".format(*camera.size),
        "framerate": camera.fps,
        "input_format": camera.format and _FFMPEG_FORMATS[camera.format],
    }
    chosen = {name: str(value) for name, value in options.items() if value}
    return {"target": camera.target, "layout": "v4l2", "options": chosen | {"analyzeduration": "1"}}


def for_gstreamer(source: Camera | Path) -> Request:
    """The pipeline up to its decoder. Only numbers go into the description."""
    if isinstance(source, Path):
        return {"description": "filesrc name=source", "properties": {"location": str(source)}, "live": False}
    mode = ",width={},height={}".format(*source.size) if source.size else ""
    mode += f",framerate={source.fps}/1" if source.fps else ""
    properties: dict[str, Any]
    if source.kind == "rtsp":
        description, properties = _GSTREAMER_RTSP, {"location": source.target}
    elif source.kind == "csi":
        description, properties = f"nvarguscamerasrc name=source ! {_NVMM}{mode}", {"sensor-id": int(source.target)}
    else:
        description = f"v4l2src name=source ! {_GSTREAMER_FORMATS[source.format]}{mode}"
        properties = {"device": source.target}
    return {"description": description, "properties": properties, "live": True}
