"""Mamba's selective scan, and VMamba's four-direction version, in PyTorch. `scan_onnx` has the equations."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgekit.errors import ModelError
from edgekit.layers import tracing
from edgekit.layers.scan_onnx import SELECTIVE_SCAN, SELECTIVE_SCAN_2D

_FIRST_STEPS = 0.001, 0.1  # the range that Mamba draws a channel's first step size from
_SCAN = "selective_scan_fn"


def selective_scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor, bias: Tensor, softplus: bool = True
) -> Tensor:
    """Scan the sequences `u` [N,D,L] and return a tensor of their shape.

    `delta` is [N,D,L], `a` [D,S], and `skip` and `bias` [D]. `b` and `c` are [N,G,S,L], shared by each group of D/G
    channels. Without `softplus`, the step size is simply `delta + bias`.
    """
    if tracing.is_recording():
        return tracing.node(SELECTIVE_SCAN, [u, delta, a, b, c, skip, bias], u.shape, softplus=int(softplus))
    batch, groups, states, length = b.shape
    step = delta + bias[:, None]
    step = functional.softplus(step) if softplus else step
    # Chunks advance side by side, so Python loops about 3 sqrt(L) times.
    size = math.isqrt(length - 1) + 1

    def chunked(tensor: Tensor, new_axis: int) -> Tensor:
        """Return [position in the chunk, N, G, D/G or 1, S or 1, chunk]."""
        padded = functional.pad(tensor.reshape(batch, groups, -1, length), (0, -length % size))
        return padded.unflatten(3, (-1, size)).movedim(4, 0).unsqueeze(new_axis).contiguous()

    steps, rates = chunked(step, 4), a.reshape(groups, -1, states, 1)
    decays, gains = (steps * rates).exp().unbind(), (chunked(step * u, 4) * chunked(b, 3)).unbind()
    chunk_gains = _recur(torch.zeros_like(gains[0]), decays, gains)[-1].unbind(-1)
    chunk_decays = (steps.sum(0) * rates).exp().unbind(-1)
    entries = torch.stack(_recur(torch.zeros_like(chunk_gains[0]), chunk_decays, chunk_gains)[:-1], dim=-1)
    hidden = _recur(entries, decays, gains)[1:]
    y = torch.stack([(state * weights).sum(3) for state, weights in zip(hidden, chunked(c, 3), strict=True)], dim=-1)
    return (y.reshape(*u.shape[:2], -1)[..., :length] + skip[:, None] * u).to(u.dtype)


def _recur(state: Tensor, decays: tuple[Tensor, ...], gains: tuple[Tensor, ...]) -> list[Tensor]:
    """Return the first state and each one after it."""
    states = [state]
    for decay, gain in zip(decays, gains, strict=True):
        states.append(torch.addcmul(gain, decay, states[-1]))
    return states


def selective_scan_2d(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, skip: Tensor, bias: Tensor) -> Tensor:
    """Scan the images `u` [N,D,H,W] by rows, by columns, and each of those backwards, and return the sum.

    `delta` is [N,4D,H,W], `a` [4D,S], `b` and `c` [N,4S,H,W], and `skip` and `bias` [4D].
    """
    if tracing.is_recording():
        return tracing.node(SELECTIVE_SCAN_2D, [u, delta, a, b, c, skip, bias], u.shape)
    sequences, steps, b, c = map(in_scan_order, (u.repeat(1, 4, 1, 1), delta, b, c))
    y = selective_scan(sequences.flatten(1, 2), steps.flatten(1, 2), a, b, c, skip, bias)
    return sum_directions(y, *u.shape[2:])


def in_scan_order(images: Tensor) -> Tensor:
    """Flatten [N,4C,H,W] to [N,4,C,L]: by rows, by columns, and each of those backwards."""
    flat = [(image.mT if k % 2 else image).flatten(2) for k, image in enumerate(images.chunk(4, dim=1))]
    return torch.stack([flat[0], flat[1], flat[2].flip(2), flat[3].flip(2)], dim=1)


def sum_directions(sequences: Tensor, height: int, width: int) -> Tensor:
    """Put four directions' results [N,4C,L] back in image order, and sum them to [N,C,H,W]."""
    rows, columns, rows_back, columns_back = sequences.chunk(4, dim=1)
    by_columns = (columns + columns_back.flip(2)).unflatten(2, (width, height)).mT
    return (rows + rows_back.flip(2)).unflatten(2, (height, width)) + by_columns


class SelectiveScan2d(nn.Module):
    """A selective scan of an image in four directions, each with its own parameters.

    Each channel has `states` hidden states. `rank` is that of the step size's projection, channels / 16 by default.
    The projections are pointwise, so nothing is reordered outside the scan.
    """

    def __init__(self, channels: int, states: int = 16, rank: int | None = None) -> None:
        super().__init__()
        rank = rank or math.ceil(channels / 16)
        self.sizes = [4 * rank, 4 * states, 4 * states]
        self.project = nn.Conv2d(channels, sum(self.sizes), 1, bias=False)
        self.to_delta = nn.Conv2d(4 * rank, 4 * channels, 1, groups=4, bias=False)
        self.log_rates = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(4 * channels, 1))
        self.skip = nn.Parameter(torch.ones(4 * channels))
        steps = torch.empty(4 * channels).uniform_(*map(math.log, _FIRST_STEPS)).exp()
        self.step_bias = nn.Parameter(steps.expm1().log())

    def forward(self, x: Tensor) -> Tensor:
        """Scan [N,C,H,W] and return the sum of the four directions, in the same shape."""
        low_rank, b, c = self.project(x).split(self.sizes, dim=1)
        return selective_scan_2d(x, self.to_delta(low_rank), -self.log_rates.exp(), b, c, self.skip, self.step_bias)


def _scan_replacement(original: Callable[..., Any] | None) -> Callable[..., Tensor]:
    """Return a stand-in for the `selective_scan_fn` of mamba_ssm or VMamba, whose later parameters differ."""
    mamba = ["u", "delta", "A", "B", "C", "D", "z", "delta_bias", "delta_softplus", "return_last_state"]
    parameters = inspect.signature(original).parameters if callable(original) else {}
    order = list(parameters) if "delta_softplus" in parameters else mamba
    defaults = {name: entry.default for name, entry in parameters.items() if entry.default is not entry.empty}

    def replacement(*args: Any, **kwargs: Any) -> Tensor:
        given = defaults | dict(zip(order, args, strict=False)) | kwargs
        u, delta, a, b, c = (given[name] for name in order[:5])
        if given.get("return_last_state") or a.is_complex() or min(b.ndim, c.ndim) < 3:
            raise ModelError(
                "selective_scan_fn can be exported only with a real A, with B and C that depend on the input, and"
                " without return_last_state. Change the call, or write that scan in plain PyTorch."
            )
        b, c = (tensor if tensor.ndim == 4 else tensor[:, None] for tensor in (b, c))
        if b.shape[1] != c.shape[1]:
            groups = math.lcm(b.shape[1], c.shape[1])
            b, c = (tensor.repeat_interleave(groups // tensor.shape[1], dim=1) for tensor in (b, c))
        skip, bias = (a.new_zeros(len(a)) if given.get(name) is None else given[name] for name in ("D", "delta_bias"))
        y = selective_scan(u, delta, a, b, c, skip, bias, bool(given.get("delta_softplus")))
        return y if given.get("z") is None else y * functional.silu(given["z"])

    return replacement


@contextmanager
def replace_calls(module: nn.Module) -> Iterator[None]:
    """Replace `selective_scan_fn` wherever the module can reach it, outside the trace too, since it needs a GPU."""
    names = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
    files = [
        sys.modules[name] for name in names & set(sys.modules) if name.partition(".")[0] not in ("torch", "builtins")
    ]
    places: set[tuple[object, str]] = {(file, _SCAN) for file in files}  # also where its import failed
    for owner in (*files, *module.modules()):
        functions = ((name, value) for name, value in vars(owner).items() if inspect.isfunction(value))
        places |= {(owner, name) for name, function in functions if function.__name__ == _SCAN}
    with ExitStack() as stack:
        for owner, name in places:
            replacement = _scan_replacement(vars(owner).get(name))
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield
