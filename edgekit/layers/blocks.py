"""PyTorch blocks of research detectors that need only standard ONNX operators.

The YOLO family's plain blocks come first. CBAM, C3TR and GhostConv are used by FF-YOLO, CASK by DCI-Net, ECAConv and
ECACSP by DS MYOLO, MLFF by STNet and CDEM by MADENet. `inputs` and `outputs` count channels, and maps are [N,C,H,W].
"""

import torch
from torch import Tensor, nn


class Conv(nn.Sequential):
    """Convolution, batch norm and activation. A stride of 1 keeps the map's size."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        *,
        groups: int = 1,
        dilation: int = 1,
        activation: type[nn.Module] = nn.SiLU,
    ) -> None:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, groups, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), activation())


def projection(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    """Build a pointwise Conv with no activation."""
    return Conv(inputs, outputs, 1, stride, activation=nn.Identity)


class Residual(nn.Sequential):
    """Layers with a residual connection around them."""

    def forward(self, input: Tensor) -> Tensor:
        """Add the layers' result to their input."""
        return input + super().forward(input)


def _bottleneck(channels: int, first_kernel: int, shortcut: bool) -> nn.Module:
    """Build two Convs, with a residual connection if `shortcut` is set."""
    layers = Conv(channels, channels, first_kernel), Conv(channels, channels, 3)
    return Residual(*layers) if shortcut else nn.Sequential(*layers)


class CrossStage(nn.Module):
    """Half of the channels go through `inner`, and half go round it."""

    def __init__(self, inputs: int, outputs: int, inner: nn.Module) -> None:
        super().__init__()
        self.through = nn.Sequential(Conv(inputs, outputs // 2), inner)
        self.around = Conv(inputs, outputs // 2)
        self.merge = Conv(outputs // 2 * 2, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Run both halves and merge them."""
        return self.merge(torch.cat([self.through(x), self.around(x)], 1))


class C3(CrossStage):
    """YOLOv5's stage."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, shortcut: bool = True, kernel: int = 1) -> None:
        chain = (_bottleneck(outputs // 2, kernel, shortcut) for _ in range(depth))
        super().__init__(inputs, outputs, nn.Sequential(*chain))


class C2f(nn.Module):
    """YOLOv8's stage: the result of every bottleneck is kept and merged."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, shortcut: bool = True) -> None:
        super().__init__()
        self.half_width = outputs // 2
        self.enter = Conv(inputs, 2 * self.half_width)
        self.chain = nn.ModuleList(_bottleneck(self.half_width, 3, shortcut) for _ in range(depth))
        self.merge = Conv((2 + depth) * self.half_width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Run the bottlenecks and merge every result."""
        maps = list(self.enter(x).split([self.half_width] * 2, 1))
        for link in self.chain:
            maps.append(link(maps[-1]))
        return self.merge(torch.cat(maps, 1))


class SPPF(nn.Module):
    """Three max pools in a row, which see 5, 9 and 13 cells a side."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.enter = Conv(inputs, inputs // 2)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.merge = Conv(inputs // 2 * 4, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Pool three times and merge every result."""
        maps = [self.enter(x)]
        for _ in range(3):
            maps.append(self.pool(maps[-1]))
        return self.merge(torch.cat(maps, 1))


def _channel_mlp(channels: int, reduction: int = 16) -> nn.Module:
    """Build a two-layer perceptron over a pooled map's channels."""
    hidden = max(channels // reduction, 4)
    return nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, channels, 1))


class SpatialGate(nn.Module):
    """Weights from 0 to 1 for each cell, from the mean and the maximum of its channels."""

    def __init__(self, gates: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, gates, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        """Return [N,gates,H,W]."""
        return self.conv(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


class CBAM(nn.Module):
    """Convolutional block attention: weigh the channels, then the cells."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channel = _channel_mlp(channels)
        self.spatial = SpatialGate(1)

    def forward(self, x: Tensor) -> Tensor:
        """Return the weighted map."""
        x = x * (self.channel(x.mean((2, 3), keepdim=True)) + self.channel(x.amax((2, 3), keepdim=True))).sigmoid()
        return x * self.spatial(x)


class SelfAttention(nn.Module):
    """Multi-head attention among a map's cells. Its projections are convolutions, so that they run in INT8."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (projection(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        """Return a map of the same shape."""
        query, key, value = (
            project(x).flatten(2).unflatten(1, (self.heads, -1)) for project in (self.query, self.key, self.value)
        )
        weights = ((query * query.shape[2] ** -0.5).transpose(2, 3) @ key).softmax(3)
        return self.out((value @ weights.transpose(2, 3)).reshape(x.shape))


class C3TR(CrossStage):
    """A C3 stage with transformer layers in place of its bottlenecks."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, heads: int = 4) -> None:
        width = outputs // 2
        layers = nn.Sequential(Residual(projection(width, width)))
        for _ in range(depth):
            layers.append(Residual(SelfAttention(width, heads)))
            layers.append(Residual(Conv(width, width), projection(width, width)))
        super().__init__(inputs, outputs, layers)


class SelectiveKernel(nn.Module):
    """Each cell chooses between a view 5 cells wide and one 23 wide, and the choice scales the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.near = nn.Conv2d(channels, channels, 5, padding=2, groups=channels)
        self.far = nn.Conv2d(channels, channels, 7, padding=9, dilation=3, groups=channels)
        self.narrow_near, self.narrow_far = (projection(channels, channels // 2) for _ in range(2))
        self.choose = SpatialGate(2)
        self.widen = projection(channels // 2, channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return the scaled map."""
        near = self.near(x)
        near, far = self.narrow_near(near), self.narrow_far(self.far(near))
        gates = self.choose(torch.cat([near, far], 1))
        return x * self.widen(near * gates[:, :1] + far * gates[:, 1:])


class CASK(nn.Module):
    """Context-aware selective kernel: half of the channels go through bottlenecks, half through attention."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        width = outputs // 2
        # Two convolutions in place of one and a Split, which TensorRT would have to copy in INT8.
        self.enter = Conv(inputs, width)
        self.chain = nn.ModuleList(_bottleneck(width, 3, shortcut=True) for _ in range(depth))
        attention = Residual(Conv(width, width), SelectiveKernel(width), projection(width, width))
        self.context = nn.Sequential(Conv(inputs, width), attention)
        self.merge = Conv((2 + depth) * width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Run both halves and merge them."""
        maps = [self.enter(x)]
        for link in self.chain:
            maps.append(link(maps[-1]))
        return self.merge(torch.cat([self.context(x), *maps], 1))


class GhostConv(nn.Module):
    """A convolution makes half of the channels, and a depthwise one makes the other half from those."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.primary = Conv(inputs, outputs // 2, kernel, stride)
        self.ghost = Conv(outputs // 2, outputs // 2, 5, groups=outputs // 2)

    def forward(self, x: Tensor) -> Tensor:
        """Return both halves, joined."""
        x = self.primary(x)
        return torch.cat([x, self.ghost(x)], 1)


class ECAConv(nn.Module):
    """A convolution whose even channels are weighed by efficient channel attention.

    The paper splits the map, weighs one half, joins the halves and shuffles them. Taking the filters in shuffled order
    gives the same result with one multiplication, and no copy of the map.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride)
        self.neighbours = nn.Conv2d(1, 1, (3, 1), padding=(1, 0), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Convolve, and weigh the even channels."""
        x = self.conv(x)
        pairs = x.mean((2, 3), keepdim=True).reshape(x.shape[0], 1, -1, 2)
        weights = self.neighbours(pairs[..., :1]).sigmoid()
        return x * nn.functional.pad(weights, (0, 1), value=1).reshape(x.shape[0], -1, 1, 1)


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    """Concatenate two maps and shuffle their channels."""
    return torch.stack([first.flatten(2), second.flatten(2)], 2).reshape(first.shape[0], -1, *first.shape[2:])


class ECACSP(nn.Module):
    """DS MYOLO's stage: pairs of ECAConvs beside a depthwise separable convolution."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        width = outputs // 2
        self.deep = nn.Sequential(Conv(inputs, width), *(ECAConv(width, width) for _ in range(2 * depth)))
        self.shallow = separable(inputs, width)

    def forward(self, x: Tensor) -> Tensor:
        """Run both halves and interleave their channels."""
        return _interleave(self.deep(x), self.shallow(x))


def separable(inputs: int, outputs: int) -> nn.Module:
    """Build a depthwise 3x3 Conv and a pointwise one."""
    return nn.Sequential(Conv(inputs, inputs, 3, groups=inputs), Conv(inputs, outputs))


class MLFF(nn.Module):
    """Multi-layer feature fusion of an encoder's map with a decoder's map of the same shape."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = nn.ModuleList(_channel_mlp(channels) for _ in range(2))
        self.merge = Conv(channels, channels, 3, activation=nn.ReLU)

    def forward(self, encoded: Tensor, decoded: Tensor) -> Tensor:
        """Return the fused map."""
        # x * (1 + gate) is x plus its gated self, in one pass over the map.
        first, second = (
            x * (1 + attend(x.mean((2, 3), keepdim=True)).sigmoid())
            for x, attend in zip((encoded, decoded), self.attention, strict=True)
        )
        return self.merge(first + second)


class CDEM(nn.Module):
    """Cross-modality differential enhancement: each camera's map takes in the other's, in the channels that differ."""

    def __init__(self, channels: int, rgb_residual: nn.Module, thermal_residual: nn.Module) -> None:
        super().__init__()
        self.difference = nn.Conv2d(channels, channels, 1)
        self.rgb_residual, self.thermal_residual = rgb_residual, thermal_residual

    def forward(self, rgb: Tensor, thermal: Tensor) -> tuple[Tensor, Tensor]:
        """Return both cameras' enhanced maps."""
        difference = self.difference(rgb - thermal)
        gate = (difference.mean((2, 3), keepdim=True) + difference.amax((2, 3), keepdim=True)).sigmoid()
        return rgb + self.rgb_residual(rgb + gate * thermal), thermal + self.thermal_residual(thermal + gate * rgb)
