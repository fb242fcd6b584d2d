"""The real 2-D Fourier transform and its inverse in PyTorch, with the spectrum as planes that a Conv can take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from edgekit.errors import InputError
from edgekit.layers import tracing
from edgekit.layers.fourier_onnx import FORWARD_POWER, INVERSE_REAL_FFT2, REAL_FFT2


def _at_least_fp32(x: Tensor) -> Tensor:
    """Widen FP16, which PyTorch transforms only in sizes that are powers of two, and whose sums overflow."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class _FourierModule(nn.Module):
    def __init__(self, norm: str = "ortho") -> None:
        super().__init__()
        if norm not in FORWARD_POWER:
            raise InputError(f"There is no Fourier norm {norm!r}. Use one of {', '.join(FORWARD_POWER)}.")
        self.norm = norm


class RealFft2(_FourierModule):
    """The real 2-D Fourier transform. `norm` is "backward", "ortho" or "forward", as in `torch.fft`."""

    def forward(self, x: Tensor) -> Tensor:
        """Transform [N,C,H,W] to [N,2C,H,W//2+1]: the real planes, then the imaginary ones."""
        batch, channels, height, width = x.shape
        if tracing.is_recording():
            shape = (batch, 2 * channels, height, width // 2 + 1)
            return tracing.node(REAL_FFT2, [x], shape, power=FORWARD_POWER[self.norm])
        spectrum = torch.fft.rfft2(_at_least_fp32(x), norm=self.norm)
        return torch.cat([spectrum.real, spectrum.imag], dim=1).to(x.dtype)


class InverseRealFft2(_FourierModule):
    """The inverse of a `RealFft2` with the same `norm`."""

    def forward(self, spectrum: Tensor, width: int) -> Tensor:
        """Transform [N,2C,H,width//2+1] to [N,C,H,width]. Raises InputError if the width does not fit."""
        batch, planes, height, bins = spectrum.shape
        if bins != width // 2 + 1:
            raise InputError(f"A spectrum of {bins} columns does not fit a width of {width}. Pass the map's width.")
        if tracing.is_recording():
            attributes = {"power": 1 - FORWARD_POWER[self.norm], "odd_width": width % 2}
            return tracing.node(INVERSE_REAL_FFT2, [spectrum], (batch, planes // 2, height, width), **attributes)
        real, imaginary = _at_least_fp32(spectrum).chunk(2, dim=1)
        rows = torch.fft.ifft(torch.complex(real, imaginary), dim=2, norm=self.norm)
        # A filtered spectrum can have imaginary parts in bins where a real map's has none. The CPU's irfft2
        # ignores them and a GPU's does not, so they are set to zero.
        is_mirrored = 2 * torch.arange(bins, device=spectrum.device) % width != 0
        rows = torch.complex(rows.real, rows.imag * is_mirrored)
        return torch.fft.irfft(rows, width, norm=self.norm).to(spectrum.dtype)


def replace_calls(module: nn.Module) -> TorchFunctionMode:
    """Return a context in which `torch.fft`'s real 2-D transforms are traced as layers.

    Other transforms are exported as ONNX's DFT, which the compiler turns into matrix products.
    """
    return _FourierCalls()


def _as_images(x: Tensor) -> Tensor:
    return x if x.ndim == 4 else x.reshape(x.shape[0] if x.ndim > 2 else 1, -1, *x.shape[-2:])


def _resized(x: Tensor, height: int, width: int) -> Tensor:
    """Crop or pad with zeros, as `torch.fft` does with its `s`."""
    margins = (0, width - x.shape[-1], 0, height - x.shape[-2])
    return functional.pad(x, margins) if any(margins) else x


def _sizes(s: Sequence[int] | None, defaults: Sequence[int]) -> list[int]:
    return [default if size == -1 else size for size, default in zip(s or defaults, defaults, strict=True)]


def _rfft2(x: Tensor, s: Sequence[int] | None, norm: str) -> Tensor:
    spectrum = RealFft2(norm).forward(_as_images(_resized(x, *_sizes(s, x.shape[-2:]))))
    return torch.complex(*(part.reshape(*x.shape[:-2], *part.shape[2:]) for part in spectrum.chunk(2, dim=1)))


def _irfft2(x: Tensor, s: Sequence[int] | None, norm: str) -> Tensor:
    height, width = _sizes(s, (x.shape[-2], 2 * x.shape[-1] - 2))
    parts = torch.view_as_real(x).unbind(-1) if x.is_complex() else (x, torch.zeros_like(x))
    spectrum = torch.cat([_as_images(_resized(part, height, width // 2 + 1)) for part in parts], dim=1)
    return InverseRealFft2(norm).forward(spectrum, width).reshape(*x.shape[:-2], height, width)


_TRANSFORMS = {
    torch.fft.rfft2: (_rfft2, (-2, -1)),
    torch.fft.rfftn: (_rfft2, None),
    torch.fft.irfft2: (_irfft2, (-2, -1)),
    torch.fft.irfftn: (_irfft2, None),
}


class _FourierCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TRANSFORMS and tracing.is_recording():
            transform, default_axes = _TRANSFORMS[func]
            given = dict(zip(("input", "s", "dim", "norm"), args, strict=False)) | (kwargs or {})
            x, s = given["input"], given.get("s")
            dim = given.get("dim", default_axes)
            axes = list(dim if dim is not None else range(-(x.ndim if s is None else len(s)), 0))
            if len(axes) == 2:
                moved = transform(x.movedim(axes, [-2, -1]), s, given.get("norm") or "backward")
                if not moved.is_complex():
                    return moved.movedim([-2, -1], axes)
                return torch.view_as_complex(torch.view_as_real(moved).movedim([-3, -2], [a % x.ndim for a in axes]))
        return func(*args, **(kwargs or {}))
