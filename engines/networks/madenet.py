"""MADENet (Shao et al., ICPR 2024): two ResNets, for a colour and a thermal camera that are not quite in line."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from edgekit.layers import AffineSample
from edgekit.layers.blocks import CDEM, Conv, Residual, projection
from engines.networks.heads.anchored import CascadeHead
from engines.networks.heads.base import Priors, output_layer
from engines.networks.parts import Yolo

PEDESTRIAN_ANCHORS = [[(width, width / 0.41) for width in pair] for pair in ((16, 24), (32, 48), (64, 96), (128, 160))]
_ILLUMINATION_SIDE = 56

Pairs = list[tuple[Tensor, Tensor]]

_conv = partial(Conv, activation=nn.ReLU)


def _residual_function(inputs: int, outputs: int, narrow: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv(inputs, narrow), _conv(narrow, narrow, 3, stride), projection(narrow, outputs))


class Entry(nn.Module):
    """A ResNet stage's first block, whose shortcut is a projection."""

    def __init__(self, inputs: int, outputs: int, narrow: int, stride: int) -> None:
        super().__init__()
        self.residual = _residual_function(inputs, outputs, narrow, stride)
        self.shortcut = projection(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.residual(x)).relu()


class TwinStage(nn.Module):
    """A ResNet stage for each camera. Their last blocks are the residual functions of a CDEM."""

    def __init__(self, inputs: int, outputs: int, narrow: int, depth: int, stride: int) -> None:
        super().__init__()
        residual = partial(_residual_function, outputs, outputs, narrow)

        def blocks() -> nn.Module:
            middle = (nn.Sequential(Residual(residual()), nn.ReLU()) for _ in range(depth - 2))
            return nn.Sequential(Entry(inputs, outputs, narrow, stride), *middle)

        self.rgb, self.thermal, self.exchange = blocks(), blocks(), CDEM(outputs, residual(), residual())

    def forward(self, rgb: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
        rgb, thermal = self.exchange(self.rgb(rgb), self.thermal(thermal))
        return rgb.relu(), thermal.relu()


class Illumination(nn.Module):
    """How much each of the head's two stages should trust the colour camera, from 0 to 1."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.day = nn.Sequential(
            nn.Upsample(_ILLUMINATION_SIDE, mode="bilinear"),
            *(_conv(3, width, 3), nn.MaxPool2d(2), _conv(width, width // 2, 3), nn.MaxPool2d(2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Conv2d(width // 2, 1, 1)),
        )
        self.adjust = nn.Conv2d(1, 1, 1)

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        day = self.day(rgb).sigmoid()
        return day, self.adjust(day).sigmoid()


class TwinResNet(nn.Module):
    """Gives both cameras' maps at strides 8 to 64, and the illumination weights."""

    def __init__(self, stem: int, widths: Sequence[int], narrowing: int, depths: Sequence[int], extra: int) -> None:
        super().__init__()
        self.stems = nn.ModuleList(nn.Sequential(_conv(3, stem, 7, 2), nn.MaxPool2d(3, 2, 1)) for _ in range(2))
        layout = zip([stem, *widths[:-1]], widths, depths, (1, 2, 2, 2), strict=True)
        self.stages = nn.ModuleList(TwinStage(i, o, o // narrowing, depth, stride) for i, o, depth, stride in layout)
        self.extras = nn.ModuleList(_conv(widths[-1], extra, 3, 2) for _ in range(2))
        self.illumination = Illumination(stem)

    def forward(self, rgb: Tensor, thermal: Tensor) -> tuple[Pairs, tuple[Tensor, Tensor]]:
        pairs = [(self.stems[0](rgb), self.stems[1](thermal))]
        for stage in self.stages:
            pairs.append(stage(*pairs[-1]))
        pairs.append((self.extras[0](pairs[-1][0]), self.extras[1](pairs[-1][1])))
        return pairs[2:], self.illumination(rgb)


class Alignment(nn.Module):
    """One scale of MSAM: warps the thermal map onto the colour one, by an affine matrix that it reads from both."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        matrix = output_layer(hidden, torch.eye(2, 3).flatten())
        nn.init.zeros_(matrix.weight)
        self.locate = nn.Sequential(
            _conv(2 * channels, hidden), _conv(hidden, hidden, 3), nn.AdaptiveAvgPool2d(1), matrix
        )
        self.sample = AffineSample()

    def forward(self, rgb: Tensor, thermal: Tensor) -> Tensor:
        return self.sample(thermal, self.locate(torch.cat([rgb, thermal], 1)).reshape(-1, 2, 3))


class AlignAndWeigh(nn.Module):
    """Each level's two maps, aligned and mixed: all levels for the head's first stage, then all for its second."""

    def __init__(self, widths: Sequence[int], hidden: int) -> None:
        super().__init__()
        self.align = nn.ModuleList(Alignment(width, hidden) for width in widths)

    def forward(self, features: tuple[Pairs, tuple[Tensor, Tensor]]) -> list[Tensor]:
        pairs, weights = features
        aligned = [(rgb, align(rgb, thermal)) for (rgb, thermal), align in zip(pairs, self.align, strict=True)]
        return [weight * rgb + (1 - weight) * thermal for weight in weights for rgb, thermal in aligned]


def madenet(
    classes: int,
    stem: int = 64,
    widths: Sequence[int] = (256, 512, 1024, 2048),
    narrowing: int = 4,
    depths: Sequence[int] = (3, 4, 6, 3),
    hidden: int = 256,
    anchors: Priors = PEDESTRIAN_ANCHORS,
) -> Yolo:
    """The defaults are ResNet-50's. `hidden` is the channels inside the head and of the level at stride 64."""
    levels = [*widths[1:], hidden]
    return Yolo(
        TwinResNet(stem, widths, narrowing, depths, hidden),
        AlignAndWeigh(levels, hidden // 4),
        CascadeHead(levels, (8, 16, 32, 64), anchors, classes, hidden),
    )
