"""Which of GStreamer's elements to use. The system's Python may run this, so it imports nothing."""

_BGRX = "capsfilter caps=video/x-raw,format=BGRx"
# A colorimetry is RANGE:MATRIX:TRANSFER:PRIMARIES, where 0 is unknown.
_BT601, _YUV_OF_UNKNOWN_RANGE = "0:4:0:0", ("0:3:", "0:4:", "0:6:")


def converter_for(
    nvmm: bool, pixel_format: str | None, colorimetry: str | None = None, full_range: bool = False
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
    # The H.264 parser drops the range unless all colour tags are set. videoconvert then guesses it: limited where
    # there is no tag at all, and otherwise full.
    colorimetry = colorimetry or (_BT601 if full_range else "")
    if colorimetry.startswith(_YUV_OF_UNKNOWN_RANGE):
        stated = f"{1 if full_range else 2}{colorimetry[1:]}"
        return f'capssetter caps="video/x-raw,colorimetry=(string){stated}" ! videoconvert ! {_BGRX}'
    return f"videoconvert ! {_BGRX}"


def is_avoided(element: str, media: str) -> bool:
    """NVIDIA's JPEG decoders need a parser before them, and stall on some cameras even then."""
    return media == "image/jpeg" and element.startswith("nv")
