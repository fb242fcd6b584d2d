"""The PyTorch and ONNX sides of snake.cu."""

from onnx_ir import Value
from torch import Tensor, nn

from edgekit.layers import tracing
from edgekit.layers.functions import Builder, Layer


def body(op: Builder, x: Value) -> Value:
    frequency = op.number("frequency")
    wave = op.Sin(op.Mul(x, frequency))
    return op.Add(x, op.Div(op.Mul(wave, wave), frequency))


SNAKE = Layer("Snake", inputs=("x",), attributes=("frequency",), body=body, namespace="acme")


class Snake(nn.Module):
    def __init__(self, frequency: float = 1.0) -> None:
        super().__init__()
        self.frequency = float(frequency)

    def forward(self, x: Tensor) -> Tensor:
        if tracing.is_recording():
            return tracing.node(SNAKE, [x], x.shape, frequency=self.frequency)
        return x + (self.frequency * x).sin() ** 2 / self.frequency
