"""What the detectors share: a backbone that keeps its last maps, a two-way neck, and the whole."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from edgekit.layers.blocks import Conv
from engines.networks.heads.base import Head

Stage = Callable[[int, int], nn.Module]
"""Makes a layer from its input and output channels."""


def strided_conv(inputs: int, outputs: int) -> nn.Module:
    return Conv(inputs, outputs, 3, 2)


def nearest(channels: int) -> nn.Module:
    return nn.Upsample(scale_factor=2)


class Backbone(nn.Module):
    """Stages in a row, each halving the map. Gives the results of the last `kept`, finest first."""

    def __init__(self, stages: Sequence[nn.Module], kept: int = 3) -> None:
        super().__init__()
        self.stages, self.kept = nn.ModuleList(stages), kept

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps[-self.kept :]


class PathAggregation(nn.Module):
    """YOLOv8's neck: from the coarsest map to the finest and back, joining neighbours at each step."""

    def __init__(
        self,
        widths: Sequence[int],
        merge: Stage,
        enlarge: Callable[[int], nn.Module] = nearest,
        shrink: Stage = strided_conv,
        finest_input: int | None = None,
    ) -> None:
        """Each level keeps its width, unless the finest comes in with `finest_input` channels."""
        super().__init__()
        steps, inputs = list(pairwise(widths)), [finest_input or widths[0], *widths[1:]]
        self.enlarge = nn.ModuleList(enlarge(coarse) for _, coarse in steps)
        self.merge_fine = nn.ModuleList(merge(inputs[i] + coarse, fine) for i, (fine, coarse) in enumerate(steps))
        self.shrink = nn.ModuleList(shrink(fine, fine) for fine, _ in steps)
        self.merge_coarse = nn.ModuleList(merge(fine + coarse, coarse) for fine, coarse in steps)

    def forward(self, levels: Sequence[Tensor]) -> list[Tensor]:
        maps = list(levels)
        for i in reversed(range(len(maps) - 1)):
            maps[i] = self.merge_fine[i](torch.cat([self.enlarge[i](maps[i + 1]), maps[i]], 1))
        for i in range(len(maps) - 1):
            maps[i + 1] = self.merge_coarse[i](torch.cat([self.shrink[i](maps[i]), maps[i + 1]], 1))
        return maps


class Yolo(nn.Module):
    """Takes an RGB image from 0 to 1 for each of the backbone's inputs."""

    def __init__(self, backbone: nn.Module, neck: nn.Module, head: Head) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head

    def features(self, *images: Tensor) -> list[Tensor]:
        return self.neck(self.backbone(*images))

    def forward(self, *images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return self.head(self.features(*images))
