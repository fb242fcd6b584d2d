"""The ONNX bodies of Mamba's selective scan, and of its four-direction version for images.

    step = softplus(delta + bias);  h = exp(step * a) * h + step * b * u;  y = sum(c * h) + skip * u

The sequence is cut into chunks that advance side by side, so the loops are short and the graph does not grow.
"""

from onnx_ir import Value

from edgekit.layers.functions import Builder, Layer, LayerExample
from edgekit.layers.patterns import LayerFamily

_CHUNK = 32
_BEFORE_FIRST = -(2**31)  # where a reversing Slice ends


def _scan(op: Builder, u: Value, step: Value, a: Value, b: Value, c: Value, skip: Value) -> Value:
    """Build the recurrence for given step sizes. `scan.selective_scan` describes the shapes."""
    batch, groups, states, length = op.sizes(b, 4)
    chunks = op.Div(op.Add(length, [_CHUNK - 1]), [_CHUNK])
    padding = op.Concat([0] * 7, op.Sub(op.Mul(chunks, [_CHUNK]), length), axis=0)

    def chunked(tensor: Value, new_axis: int) -> Value:
        """Return [position in the chunk, N, G, D/G or 1, S or 1, chunk]. A padded step of 0 keeps the state."""
        padded = op.Pad(op.reshape(tensor, batch, groups, -1, length), padding)
        positions = op.Transpose(op.reshape(padded, 0, 0, 0, chunks, _CHUNK), perm=[4, 0, 1, 2, 3])
        return op.Unsqueeze(positions, [new_axis])

    steps, inputs, b, c = chunked(step, 4), chunked(op.Mul(step, u), 4), chunked(b, 3), chunked(c, 3)
    a = op.reshape(a, 1, groups, -1, states, 1)

    def advance(op: Builder, state: Value, step: Value, stepped: Value, b: Value) -> list[Value]:
        return [op.Add(op.Mul(op.Exp(op.Mul(step, a)), state), op.Mul(stepped, b))]

    def carry(op: Builder, state: Value, decay: Value, gain: Value) -> list[Value]:
        return [op.Add(op.Mul(decay, state), gain), state]

    def read_out(op: Builder, state: Value, step: Value, stepped: Value, b: Value, c: Value) -> list[Value]:
        [state] = advance(op, state, step, stepped, b)
        return [state, op.ReduceSum(op.Mul(state, c), [3], keepdims=0)]

    decays = op.Exp(op.Mul(op.ReduceSum(steps, [0], keepdims=0), a))
    [gains] = op.scan(advance, op.Expand(0.0, op.Shape(decays)), steps, inputs, b)
    by_chunk = [op.Transpose(tensor, perm=[4, 0, 1, 2, 3]) for tensor in (decays, gains)]
    _, entries = op.scan(carry, op.Expand(0.0, op.Shape(decays, end=4)), *by_chunk)
    _, y = op.scan(read_out, op.Transpose(entries, perm=[1, 2, 3, 4, 0]), steps, inputs, b, c)
    y = op.reshape(op.Transpose(y, perm=[1, 2, 3, 4, 0]), batch, op.Shape(u, start=1, end=2), -1)
    return op.Add(op.part(y, 2, 0, length), op.Mul(u, op.Unsqueeze(skip, [1])))


def _softplus(op: Builder, x: Value) -> Value:
    """Build a softplus that cannot overflow, however a back end computes Softplus."""
    return op.Add(op.Relu(x), op.Softplus(op.Neg(op.Abs(x))))


def _scan_1d(op: Builder, u: Value, delta: Value, a: Value, b: Value, c: Value, skip: Value, bias: Value) -> Value:
    step = op.Add(delta, op.Unsqueeze(bias, [1]))
    step = op.Where(op.Greater(op.integer("softplus"), 0), _softplus(op, step), step)
    return op.Reshape(_scan(op, u, step, a, b, c, skip), op.Shape(u))


def _scan_2d(op: Builder, u: Value, delta: Value, a: Value, b: Value, c: Value, skip: Value, bias: Value) -> Value:
    """Build the body of `scan.selective_scan_2d`, which describes the shapes and the four directions."""
    batch, channels, height, width = op.sizes(u, 4)
    length = op.Mul(height, width)

    def backwards(sequence: Value) -> Value:
        return op.Slice(sequence, [-1], [_BEFORE_FIRST], [-1], [-1])

    def in_scan_order(images: list[Value]) -> Value:
        ordered = [op.Transpose(image, perm=[0, 1, 3, 2]) if k % 2 else image for k, image in enumerate(images)]
        flat = [op.reshape(image, batch, 1, -1, length) for image in ordered]
        return op.Concat(flat[0], flat[1], backwards(flat[2]), backwards(flat[3]), axis=1)

    def directions(tensor: Value) -> list[Value]:
        stacked = op.reshape(tensor, batch, 4, -1, height, width)
        return [op.Gather(stacked, k, axis=1) for k in range(4)]

    steps = directions(_softplus(op, op.Add(delta, op.Unsqueeze(bias, [1, 2]))))
    sequences, step = (op.reshape(in_scan_order(images), batch, -1, length) for images in ([u] * 4, steps))
    y = _scan(op, sequences, step, a, in_scan_order(directions(b)), in_scan_order(directions(c)), skip)
    y = op.reshape(y, batch, 4, channels, length)
    by_rows, by_columns = (op.Add(op.Gather(y, k, axis=1), backwards(op.Gather(y, k + 2, axis=1))) for k in range(2))
    by_columns = op.Transpose(op.reshape(by_columns, batch, channels, width, height), perm=[0, 1, 3, 2])
    return op.Add(op.Reshape(by_rows, op.Shape(u)), by_columns)


_INPUTS = ("u", "delta", "a", "b", "c", "skip", "bias")
_PARAMETERS = ("a", "skip", "bias")

SELECTIVE_SCAN = Layer(
    "SelectiveScan",
    _INPUTS,
    ("softplus",),
    _scan_1d,
    float32=_PARAMETERS,
    example=LayerExample([(1, 8, 96), (1, 8, 96), (8, 4), (1, 2, 4, 96), (1, 2, 4, 96), (8,), (8,)], {"softplus": 1}),
)
SELECTIVE_SCAN_2D = Layer(
    "SelectiveScan2d",
    _INPUTS,
    (),
    _scan_2d,
    float32=_PARAMETERS,
    any_size=True,
    example=LayerExample([(1, 3, 16, 16), (1, 12, 16, 16), (12, 4), *[(1, 16, 16, 16)] * 2, (12,), (12,)], {}),
)
FAMILY = LayerFamily("edgekit.layers.scan", (SELECTIVE_SCAN, SELECTIVE_SCAN_2D))
