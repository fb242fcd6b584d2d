"""Multi-scale deformable attention in PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import InputError
from edgekit.layers import tracing
from edgekit.layers.attention_onnx import DEFORMABLE_ATTENTION, point_maps

Shapes = Sequence[tuple[int, int]]


def deformable_attention(
    value: Tensor, locations: Tensor, weights: Tensor, shapes: Shapes, points: Sequence[int]
) -> Tensor:
    """Return each query's weighted sum of the values at its sampling locations, as [N,Q,heads,C].

    `value` is [N,cells,heads,C], `weights` [N,Q,heads,P], and `locations` [N,Q,heads,P,2], with x and y from 0 to 1.
    Each level has a (height, width) in `shapes` and a number of the P points in `points`.
    """
    batch, cells, heads, channels = value.shape
    areas = [height * width for height, width in shapes]
    if sum(areas) != cells or len(points) != len(shapes) or sum(points) != weights.shape[3]:
        raise InputError(
            f"Levels of {list(shapes)} with {list(points)} points do not fit {cells} cells and {weights.shape[3]}"
            " weights. Give each level's height and width, and its number of points."
        )
    if tracing.is_recording():
        shape = (batch, weights.shape[1], heads, channels)
        return tracing.node(DEFORMABLE_ATTENTION, [value, locations, weights], shape, **point_maps(shapes, points))
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split(areas, dim=2)
    grids = (2 * locations - 1).to(value.dtype).transpose(1, 2).flatten(0, 1).split(list(points), dim=2)
    # On the CPU, PyTorch misreads FP16 tensors that are not contiguous.
    samples = [
        functional.grid_sample(level.unflatten(2, shape).contiguous(), grid.contiguous(), align_corners=False)
        for level, shape, grid in zip(maps, shapes, grids, strict=True)
    ]
    attended = (torch.cat(samples, dim=3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return attended.unflatten(0, (batch, heads)).permute(0, 3, 1, 2)


class DeformableAttention(nn.Module):
    """Attention in which each query samples a few points around its reference on every level (Zhu et al., 2021).

    `points` has the number of points on each level. Raises InputError unless `heads` divides `channels`.
    """

    def __init__(self, channels: int, heads: int = 8, points: Sequence[int] = (4, 4, 4)) -> None:
        super().__init__()
        if heads < 1 or channels % heads:
            raise InputError(f"DeformableAttention needs a number of heads that divides its {channels} channels.")
        self.heads, self.points = heads, tuple(points)
        self.offsets = nn.Linear(channels, heads * sum(points) * 2)
        self.weights = nn.Linear(channels, heads * sum(points))
        self.project_value = nn.Linear(channels, channels)
        self.project_output = nn.Linear(channels, channels)

    def forward(self, query: Tensor, reference: Tensor, value: Tensor, shapes: Shapes) -> Tensor:
        """Return [N,Q,C] for `query` [N,Q,C] and `reference` [N,Q,2], whose x and y run from 0 to 1.

        `value` [N,cells,C] holds the levels one after another, and `shapes` the height and width of each.
        """
        maps = point_maps(shapes, self.points)
        sizes = query.new_tensor([maps["widths"], maps["heights"]]).T
        locations = reference[:, :, None, None] + self.offsets(query).unflatten(2, (self.heads, -1, 2)) / sizes
        weights = self.weights(query).unflatten(2, (self.heads, -1)).softmax(3)
        value = self.project_value(value).unflatten(2, (self.heads, -1))
        return self.project_output(deformable_attention(value, locations, weights, shapes, self.points).flatten(2))
