"""DySample upsampling, and warping by an affine matrix, in PyTorch."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import InputError
from edgekit.layers import tracing
from edgekit.layers.sampling_onnx import AFFINE_SAMPLE, DYSAMPLE

_OFFSET_RANGE = 0.25  # DySample's static range factor


def dysample(x: Tensor, offset: Tensor, scale: int, groups: int) -> Tensor:
    """Upsample x [N,C,H,W] by sampling it at offsets, in pixels, from the centre of each pixel.

    `offset` is [N, 2 * groups * scale * scale, H, W], ordered by x or y, group, output row and output column.
    """
    batch, channels, height, width = x.shape
    shape = (batch, channels, height * scale, width * scale)
    if tracing.is_recording():
        return tracing.node(DYSAMPLE, [x, offset], shape, scale=scale, groups=groups)
    across, down = offset.chunk(2, dim=1)
    columns = torch.arange(width, dtype=x.dtype, device=x.device)
    rows = torch.arange(height, dtype=x.dtype, device=x.device)[:, None]
    cells = (across + columns + 0.5) * (2 / width) - 1, (down + rows + 0.5) * (2 / height) - 1
    grid = torch.stack([functional.pixel_shuffle(axis, scale).flatten(0, 1) for axis in cells], dim=-1)
    planes = x.reshape(batch * groups, -1, height, width)
    return functional.grid_sample(planes, grid, padding_mode="border", align_corners=False).reshape(shape)


class DySample(nn.Module):
    """Learned upsampling (Liu et al., 2023), with linear offsets and a static range. Untrained, it is near bilinear.

    Each of the `groups` of channels has its own offsets. Raises InputError unless `groups` divides `channels`.
    """

    cell_centres: Tensor

    def __init__(self, channels: int, scale: int = 2, groups: int = 4) -> None:
        super().__init__()
        if scale < 1 or groups < 1 or channels % groups:
            raise InputError(f"DySample needs a positive scale and groups that divide its {channels} channels.")
        self.scale, self.groups = scale, groups
        self.offset = nn.Conv2d(channels, 2 * groups * scale**2, 1)
        nn.init.normal_(self.offset.weight, std=0.001)
        assert self.offset.bias is not None
        nn.init.zeros_(self.offset.bias)
        centres = ((torch.arange(scale) + 0.5) / scale - 0.5).expand(groups, scale, scale)
        self.register_buffer("cell_centres", torch.stack([centres, centres.mT]).flatten(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Upsample [N,C,H,W] by `scale`."""
        assert self.offset.bias is not None
        # Scaling and shifting the parameters, not the result, leaves one convolution in the exported graph.
        bias = self.offset.bias * _OFFSET_RANGE + self.cell_centres
        return dysample(x, functional.conv2d(x, self.offset.weight * _OFFSET_RANGE, bias), self.scale, self.groups)


class AffineSample(nn.Module):
    """PyTorch's `affine_grid` and a bilinear `grid_sample` in one layer, with the same arguments."""

    def __init__(self, align_corners: bool = False, padding_mode: Literal["zeros", "border"] = "zeros") -> None:
        super().__init__()
        if padding_mode not in ("zeros", "border"):
            raise InputError(f"AffineSample has no padding mode {padding_mode!r}. Use 'zeros' or 'border'.")
        self.align_corners, self.padding_mode = align_corners, padding_mode

    def forward(self, x: Tensor, theta: Tensor) -> Tensor:
        """Warp x [N,C,H,W] by theta [N,2,3], keeping its size."""
        if tracing.is_recording():
            attributes = {"align_corners": int(self.align_corners), "padding_mode": self.padding_mode}
            return tracing.node(AFFINE_SAMPLE, [x, theta], x.shape, **attributes)
        grid = functional.affine_grid(theta, list(x.shape), align_corners=self.align_corners)
        return functional.grid_sample(x, grid, padding_mode=self.padding_mode, align_corners=self.align_corners)
