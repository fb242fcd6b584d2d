"""The anchor-free heads of YOLOv8 and YOLOv10."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit.layers.blocks import Conv, separable
from engines.networks.heads.base import RARE, Cells, Head, Truth, output_layer, score_loss

BINS = 16
_TOP_K = 300


class DistributionHead(Head):
    """YOLOv8's: no anchors, and each side's distance is a distribution. The output is (batch, 4 + classes, cells)."""

    reach = 1.5

    def __init__(self, widths: Sequence[int], strides: Sequence[int], classes: int, hidden: int | None = None) -> None:
        super().__init__(strides, [[(3.0 * stride, 3.0 * stride)] for stride in strides])
        box_width, score_width = hidden or max(4 * BINS, widths[0] // 4), hidden or max(widths[0], min(classes, 100))
        falling = (-0.6 * torch.arange(BINS)).repeat(4)  # so that boxes start near their prior's size
        self.box = nn.ModuleList(_branch(_plain, width, box_width, falling) for width in widths)
        layer, rare = separable if self.one_to_one else _plain, torch.full((classes,), RARE)
        self.score = nn.ModuleList(_branch(layer, width, score_width, rare) for width in widths)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        low, high, stride, scores = self._decode(maps)
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * stride, scores], 1)

    def _decode(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Both corners in cells, the stride and the scores, each with the cells as its last axis."""
        table, cells = self._by_channel(maps), self.cells(maps)
        bins, logits = table.split([4 * BINS, table.shape[1] - 4 * BINS], 1)
        shares = bins.unflatten(1, (4, BINS)).transpose(1, 2).softmax(1)
        distances = F.conv2d(shares, torch.arange(BINS).to(shares).view(1, BINS, 1, 1)).flatten(1, 2)
        points = (cells.centre / cells.stride).T[None]
        return points - distances[:, :2], points + distances[:, 2:], cells.stride.T, logits.sigmoid()

    def _by_channel(self, maps: Sequence[Tensor]) -> Tensor:
        levels = [torch.cat([box(x), score(x)], 1) for x, box, score in zip(maps, self.box, self.score, strict=True)]
        return torch.cat([level.flatten(2) for level in levels], 2)

    def table(self, maps: Sequence[Tensor]) -> Tensor:
        return self._by_channel(maps).transpose(1, 2)

    def corners(self, rows: Tensor, cells: Cells) -> Tensor:
        shares = rows[:, : 4 * BINS].unflatten(1, (4, BINS)).softmax(2)
        distances = shares @ torch.arange(BINS).to(shares) * cells.stride
        return torch.cat([cells.centre - distances[:, :2], cells.centre + distances[:, 2:]], 1)

    def own_loss(self, table: Tensor, positive: Tensor, cells: Cells, truth: Truth) -> Tensor:
        sides = torch.cat([cells.centre - truth.xyxy[:, :2], truth.xyxy[:, 2:] - cells.centre], 1) / cells.stride
        two_bins = (1 - (sides.clamp(0, BINS - 1).view(-1, 1) - torch.arange(BINS).to(sides)).abs()).clamp(min=0)
        distribution = F.cross_entropy(table[positive][:, : 4 * BINS].reshape(-1, BINS), two_bins, reduction="sum")
        return score_loss(table[..., 4 * BINS :], positive, truth.labels * truth.overlap[:, None]) + distribution / 8


class OneToOneHead(DistributionHead):
    """YOLOv10's, with lighter class branches. The output is the 300 best rows of corners, score and class."""

    one_to_one = True

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        low, high, stride, scores = self._decode(maps)
        classes, count = scores.shape[1], min(_TOP_K, scores.shape[2])
        rows = torch.cat([torch.cat([low, high], 1) * stride, scores], 1).transpose(1, 2)
        rows = _take(rows, rows[..., 4:].amax(2).topk(count).indices)
        score, pair = rows[..., 4:].flatten(1).topk(count)
        return torch.cat(
            [_take(rows[..., :4], pair // classes), score[..., None], (pair % classes)[..., None].to(score)], 2
        )


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows.gather(1, index[..., None].expand(-1, -1, rows.shape[2]))


def _plain(inputs: int, outputs: int) -> nn.Module:
    return Conv(inputs, outputs, 3)


def _branch(layer: Callable[[int, int], nn.Module], inputs: int, hidden: int, bias: Tensor) -> nn.Module:
    return nn.Sequential(layer(inputs, hidden), layer(hidden, hidden), output_layer(hidden, bias))
