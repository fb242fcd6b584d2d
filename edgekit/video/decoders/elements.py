"""Which of GStreamer's elements to use. The system's Python may run this, so it imports nothing."""

_BGRX = "capsfilter caps=video/x-raw,format=BGRx"


def converter_for(
    nvmm: bool, pixel_format: str | None, colorimetry: str | None = None, full_range: bool | None = None
) -> str:
    """From decoded frames to BGRx, or to 16-bit grey. `nvmm`: they are in a Jetson's video memory.

    nvvidconv is for those alone. It takes any YUV in system memory for limited-range BT.601, and lacks RGB and 16-bit
    grey. Nor does it make BGRx of grey.
    """
    if nvmm and pixel_format == "GRAY8":
        return f"nvvidconv ! video/x-raw,format=GRAY8 ! videoconvert ! {_BGRX}"
    if nvmm:
        return f"nvvidconv ! {_BGRX}"
    if pixel_format in ("GRAY16_LE", "GRAY16_BE"):
        return "videoconvert ! capsfilter caps=video/x-raw,format=GRAY16_LE"
    # The H.264 parser may leave the range unknown, which videoconvert takes for full.
    if full_range is not None and colorimetry and colorimetry.startswith("0:"):
        stated = f"{1 if full_range else 2}{colorimetry[1:]}"
        return f'capssetter caps="video/x-raw,colorimetry=(string){stated}" ! videoconvert ! {_BGRX}'
    return f"videoconvert ! {_BGRX}"


def is_avoided(element: str, media: str) -> bool:
    """NVIDIA's JPEG decoders need a parser before them, and stall on some cameras even then."""
    return media == "image/jpeg" and element.startswith("nv")
