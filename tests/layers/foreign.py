"""Layers written as other projects write them, with no help from edgekit."""

import io
import warnings

import onnx
import torch
from torch import nn
from torch.nn import functional


def exported(module, example, opset=17, dynamo=False, free_batch=True):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = ({0: "batch"},) if free_batch else None
            return torch.onnx.export(
                module.eval(), (example,), dynamic_shapes=shapes, opset_version=opset, verbose=False
            ).model_proto
        file, axes = io.BytesIO(), {"x": {0: "batch"}} if free_batch else None
        torch.onnx.export(
            module.eval(), (example,), file, input_names=["x"], dynamic_axes=axes, opset_version=opset, dynamo=False
        )
    return onnx.load_from_string(file.getvalue())


class Upsampler(nn.Module):
    """DySample's chain. `bend` changes the grid, which makes it something else."""

    def __init__(self, channels, scale=2, groups=4, bend=lambda grid: grid, mode="bilinear"):
        super().__init__()
        self.scale, self.groups, self.bend, self.mode = scale, groups, bend, mode
        self.offset = nn.Conv2d(channels, 2 * groups * scale**2, 1)

    def forward(self, x):
        batch, _, height, width = x.shape
        offset = (self.offset(x) * 0.25 + 0.1).view(batch, 2, -1, height, width)
        centres = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")) + 0.5
        sizes = torch.tensor([int(width), int(height)]).view(2, 1, 1, 1)
        grid = self.bend(2 * (centres[:, None] + offset) / sizes - 1).view(batch, -1, height, width)
        size = height * self.scale, width * self.scale
        grid = functional.pixel_shuffle(grid, self.scale).view(batch, 2, -1, *size).permute(0, 2, 3, 4, 1).flatten(0, 1)
        planes = x.reshape(batch * self.groups, -1, height, width)
        return functional.grid_sample(planes, grid, self.mode, "border", align_corners=False).view(batch, -1, *size)


class Warp(nn.Module):
    def __init__(self, channels, size=None, align_corners=False, padding_mode="zeros"):
        super().__init__()
        self.size, self.align_corners, self.padding_mode = size, align_corners, padding_mode
        self.locate = nn.Linear(channels, 6)

    def forward(self, x):
        theta = self.locate(x.mean((2, 3))).view(-1, 2, 3)
        grid = functional.affine_grid(theta, [*x.shape[:2], *(self.size or x.shape[2:])], self.align_corners)
        return functional.grid_sample(x, grid, padding_mode=self.padding_mode, align_corners=self.align_corners)


class Attention(nn.Module):
    """Deformable DETR's version, which stacks levels that have the same number of points."""

    heads, points, queries = 2, 3, 5

    def __init__(self, channels):
        super().__init__()
        self.place, self.weigh = (nn.Linear(channels, self.heads * 2 * self.points * n) for n in (2, 1))

    def forward(self, x):
        levels, batch = [x, functional.max_pool2d(x, 2)], x.shape[0]
        cells = torch.cat([level.flatten(2) for level in levels], dim=2).transpose(1, 2).relu()
        query, shapes = cells[:, : self.queries], [tuple(map(int, level.shape[2:])) for level in levels]
        grids = 2 * self.place(query).sigmoid().view(batch, self.queries, self.heads, 2, self.points, 2) - 1
        weights = self.weigh(query).view(batch, self.queries, self.heads, -1).softmax(-1)
        values = cells.view(batch, cells.shape[1], self.heads, -1).split([h * w for h, w in shapes], dim=1)
        samples = [
            functional.grid_sample(
                value.flatten(2).transpose(1, 2).reshape(batch * self.heads, -1, *shape),
                grids[:, :, :, level].transpose(1, 2).flatten(0, 1),
                align_corners=False,
            )
            for level, (value, shape) in enumerate(zip(values, shapes, strict=True))
        ]
        weights = weights.transpose(1, 2).reshape(batch * self.heads, 1, self.queries, -1)
        return (
            (torch.stack(samples, dim=-2).flatten(-2) * weights).sum(-1).view(batch, -1, self.queries).transpose(1, 2)
        )


class FourierUnit(nn.Module):
    """A forward transform, a filter and the inverse, once in each norm."""

    def __init__(self, channels):
        super().__init__()
        self.filter = nn.Conv2d(2 * channels, 2 * channels, 1)

    def forward(self, x):
        results = []
        for norm in ("backward", "ortho", "forward"):
            spectrum = torch.fft.rfft2(x + len(results), norm=norm)
            real, imaginary = self.filter(torch.cat([spectrum.real, spectrum.imag], dim=1)).relu().chunk(2, dim=1)
            results.append(torch.fft.irfft2(torch.complex(real, imaginary), s=x.shape[2:], norm=norm))
        return tuple(results)


class OtherTransforms(nn.Module):
    def forward(self, x):
        along_rows = torch.fft.irfft(torch.fft.rfft(x, dim=2) * 0.5, n=x.shape[2], dim=2)
        return torch.fft.ifft2(torch.fft.fft2(along_rows.tanh()) * 2).real
