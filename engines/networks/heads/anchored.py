"""Heads with anchor boxes: YOLOv5's, and MADENet's cascade."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgekit.layers.blocks import Conv
from engines.networks.heads.base import RARE, Cells, Head, Priors, Truth, output_layer, score_loss


class AnchorHead(Head):
    """YOLOv5's. The output is (batch, cells, 5 + classes): centre, size, objectness and class scores."""

    reach = 1.0

    def __init__(self, widths: Sequence[int], strides: Sequence[int], anchors: Priors, classes: int) -> None:
        super().__init__(strides, anchors)
        self.predict = _predictors(widths, anchors, _first_row(classes))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        shares = self.table(maps).sigmoid()
        return torch.cat([*_centre_and_size(shares, self.cells(maps)), shares[..., 4:]], 2)

    def table(self, maps: Sequence[Tensor]) -> Tensor:
        levels = zip(maps, self.predict, self.priors, strict=True)
        return torch.cat([_rows(predict(x), len(anchors)) for x, predict, anchors in levels], 1)

    def corners(self, rows: Tensor, cells: Cells) -> Tensor:
        return _corners(*_centre_and_size(rows.sigmoid(), cells))

    def own_loss(self, table: Tensor, positive: Tensor, cells: Cells, truth: Truth) -> Tensor:
        classes = F.binary_cross_entropy_with_logits(table[positive][:, 5:], truth.labels, reduction="sum")
        return classes + score_loss(table[..., 4], positive, truth.overlap)


class CascadeHead(Head):
    """Two SSD stages, as in ALFNet: the first moves the anchors, the second moves them again, and the scores multiply.

    It takes each level's map for the first stage, then each level's for the second. Like SSD, it gives corners and
    scores as two outputs. A row of its table is the first stage's 5 channels, then the second's.
    """

    reach = 1.0
    outputs = ("boxes", "scores")

    def __init__(
        self, widths: Sequence[int], strides: Sequence[int], anchors: Priors, classes: int, hidden: int
    ) -> None:
        super().__init__(strides, anchors)
        first, second = _first_row(0), torch.cat([torch.zeros(4), torch.full((classes,), RARE)])
        self.stem = nn.ModuleList(Conv(width, hidden, 3, activation=nn.ReLU) for width in [*widths, *widths])
        self.predict = _predictors([hidden] * len(widths), anchors, first)
        self.predict.extend(_predictors([hidden] * len(widths), anchors, second))

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        table = self.table(maps)
        return self.corners(table, self.cells(maps)), table[..., 4:5].sigmoid() * table[..., 9:].sigmoid()

    def table(self, maps: Sequence[Tensor]) -> Tensor:
        layers = zip(maps, self.stem, self.predict, [*self.priors, *self.priors], strict=True)
        rows = [_rows(predict(stem(x)), len(anchors)) for x, stem, predict, anchors in layers]
        return torch.cat([torch.cat(rows[: len(self.strides)], 1), torch.cat(rows[len(self.strides) :], 1)], 2)

    def corners(self, rows: Tensor, cells: Cells) -> Tensor:
        centre, size = cells.centre, cells.prior
        for move in (rows[..., :4], rows[..., 5:9]):
            centre, size = centre + move[..., :2] * size, size * move[..., 2:].exp()
        return _corners(centre, size)

    def own_loss(self, table: Tensor, positive: Tensor, cells: Cells, truth: Truth) -> Tensor:
        low, high = truth.xyxy[:, :2], truth.xyxy[:, 2:]
        move = torch.cat([((low + high) / 2 - cells.centre) / cells.prior, ((high - low) / cells.prior).log()], 1)
        first = F.smooth_l1_loss(table[positive][:, :4], move, reduction="sum", beta=0.1)
        first = first + score_loss(table[..., 4], positive, torch.ones_like(truth.overlap))
        return first + score_loss(table[..., 9:], positive, truth.labels * truth.overlap[:, None])


def _first_row(classes: int) -> Tensor:
    return torch.cat([torch.zeros(4), torch.tensor([RARE]), torch.zeros(classes)])


def _predictors(widths: Sequence[int], anchors: Priors, row: Tensor) -> nn.ModuleList:
    return nn.ModuleList(
        output_layer(width, row.repeat(len(level))) for width, level in zip(widths, anchors, strict=True)
    )


def _rows(x: Tensor, anchors: int) -> Tensor:
    return x.unflatten(1, (anchors, -1)).permute(0, 1, 3, 4, 2).flatten(1, 3)


def _centre_and_size(shares: Tensor, cells: Cells) -> tuple[Tensor, Tensor]:
    return (shares[..., :2] * 2 - 1) * cells.stride + cells.centre, (shares[..., 2:4] * 2) ** 2 * cells.prior


def _corners(centre: Tensor, size: Tensor) -> Tensor:
    return torch.cat([centre - size / 2, centre + size / 2], -1)
