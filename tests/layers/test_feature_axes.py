"""`gw.Recurrent` on inputs and states with several feature axes, or none."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gatework as gw
from tests.layers.scan_cases import ScanModel, assert_matches_loop

LENGTHS = [3, 5, 1, 4]
RESETS = (torch.arange(20).view(5, 4) % 3 == 0).float()
IMAGES = 5, 4, 2, 3, 4  # (steps, batch, channels, height, width)


class ConvCell(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.conv = nn.Conv2d(input_size + hidden_size, hidden_size, 3, padding=1)
        self.initial = nn.Parameter(torch.randn(hidden_size, 3, 4))

    def forward(self, x, h):
        h = self.initial.expand(len(x), -1, -1, -1) if h is None else h
        return self.conv(torch.cat([x, h], 1)).tanh()


class MatrixCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(3, 4)

    def forward(self, x, state):
        _, matrix, count = state or (None, x.new_zeros(len(x), 4, 3), x.new_ones(len(x)))
        matrix = 0.5 * matrix + self.key(x)[:, :, None] * x[:, None]
        return (matrix @ x[:, :, None]).squeeze(2) / count[:, None], matrix, count + 1


class StackLoop(ScanModel):
    """The definition of a layer, in terms of `scan`."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, xs, **options):
        if not self.layer.stacked:
            return self.scan(lambda x, s: ((s := self.layer.cell(x, s))[0], s), xs, None, **options)
        cells, states = list(self.layer.cells), []
        for pair in zip(cells[::2], cells[1::2]):
            results = [
                self.scan(lambda x, h, c=cell: (c(x, h),) * 2, xs, None, reverse=reverse, **options)
                for cell, reverse in zip(pair, (False, True))
            ]
            xs = torch.cat([ys for ys, _ in results], 2)
            states += [state for _, state in results]
        return xs, torch.stack(states)


def create_layer(kind):
    """Return a layer and its input."""
    if kind == "matrix":
        return gw.Recurrent(MatrixCell()), torch.randn(5, 4, 3)
    return gw.Recurrent(ConvCell, 2, 1, num_layers=2, bidirectional=True), torch.randn(IMAGES)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS, "resets": RESETS}], ids=["dense", "episodes"])
@pytest.mark.parametrize("kind", ["matrix", "convolution"])
def test_layer_matches_float64_loop(kind, options, backend):
    layer, x = create_layer(kind)
    with gw.backend(backend):
        assert_matches_loop(StackLoop(layer), (x,), functools.partial(layer, **options), **options)


def test_packed_input_matches_lengths_and_empty_row_keeps_initial_state():
    layer, x = create_layer("convolution")
    pack = functools.partial(pack_padded_sequence, lengths=LENGTHS, enforce_sorted=False)
    with gw.backend("cpu"):
        output, state = layer(pack(x), resets=pack(RESETS))
        torch.testing.assert_close((pad_packed_sequence(output)[0], state), layer(x, None, LENGTHS, RESETS))
        assert torch.equal(layer(x, lengths=[0, 5, 1, 4])[1][0, 0], layer.cells[0].initial)


def test_compiled_layer_matches_float64_loop():
    (layer, x), options = create_layer("convolution"), {"lengths": LENGTHS, "resets": RESETS}
    compiled = torch.compile(lambda x: layer(x, **options), backend="aot_eager", fullgraph=True)
    with gw.backend("cpu"):
        assert_matches_loop(StackLoop(layer), (x,), compiled, **options)


@pytest.mark.parametrize("feature_axes", [1, 3])
def test_stream_matches_layer(feature_axes):
    layer, x = (
        create_layer("matrix") if feature_axes == 1 else (gw.Recurrent(ConvCell(2, 1)), torch.randn(IMAGES))
    )
    stream, outputs = layer.stream(feature_axes), []
    with gw.backend("cpu"):
        for step, rows in zip(x, RESETS):
            stream.reset(rows.bool())
            outputs.append(stream(step))
        actual = torch.cat([torch.stack(outputs), stream(x)]), stream.state
        torch.testing.assert_close(actual, layer(torch.cat([x, x]), resets=torch.cat([RESETS, 0 * RESETS])))
    with pytest.raises(ValueError, match="feature_axes"):
        stream(x[None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_builtin_layer_accepts_numeric_resets(dtype):
    layer, x = gw.GRU(3, 4), torch.randn(5, 4, 3)
    assert torch.equal(layer(x, resets=RESETS.to(dtype))[0], layer(x, resets=RESETS.bool())[0])
