"""A stream computes what its layer computes in eval mode, and shares nothing with that layer."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gatework as gw

ROWS = torch.tensor([True, False, True])


class ResidualGRU(nn.GRU):
    def forward(self, x, h=None):
        y, h = super().forward(x, h)
        return y + x, h


class InitializedGRU(gw.GRU):
    """Its `forward` supplies the initial state, and changes the input size."""

    def forward(self, x, h=None):
        return super().forward(x.repeat(1, 1, 2), torch.ones(1, x.shape[1], 4) if h is None else h)


class ClosureCell(nn.GRUCell):
    def __init__(self):
        super().__init__(4, 4)
        self.gain = gain = nn.Parameter(torch.rand(4))
        self.functions = [lambda x: nn.functional.dropout(x, 0.5, self.training), lambda x, g=gain: x * g]
        self.apply_gain = functools.partial(lambda x, function: function(x), function=lambda x: x * gain)

    def forward(self, x, h):
        return super().forward(self.apply_gain(self.functions[0](self.functions[1](x))), h)


class LearnedStateCell(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(x, self.bias_hh[:4].expand(len(x), 4) if h is None else h)


class RestartingCell(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(x, x if h is None else h)


def create_hooked_layer():
    layer = gw.GRU(4, 4)
    layer.register_forward_hook(lambda module, args, result: (2 * result[0], result[1]))
    return layer


LAYERS = {
    "subclass": lambda: gw.accelerate(ResidualGRU(4, 4)),
    "subclass with initial state": lambda: InitializedGRU(8, 4),
    "hook": create_hooked_layer,
    "closure": lambda: gw.Recurrent(ClosureCell()),
    "learned state": lambda: gw.Recurrent(LearnedStateCell, 4, 4, 2),
    "restarting": lambda: gw.Recurrent(RestartingCell(4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_stream_matches_the_layer_and_ignores_later_changes(name):
    layer, x = LAYERS[name](), torch.randn(7, 3, 4)
    stream = layer.stream()
    expected, restarted = layer.eval()(x)[0], layer(x[4:])[0]
    expected = torch.cat([expected[:4], torch.where(ROWS[:, None], restarted, expected[4:])])
    for parameter in layer.train().parameters():
        parameter.data.add_(1)
    outputs = [stream(x[0])[None], stream(x[1:3]), stream(x[3])[None]]
    stream.reset(ROWS)
    assert_close(torch.cat([*outputs, stream(x[4:6]), stream(x[6])[None]]), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_state_after_reset_is_correct_or_refused(name):
    layer, x = LAYERS[name]().eval(), torch.randn(2, 3, 4)
    stream = layer.stream()
    stream(x)
    stream.reset(ROWS)
    if name in ("restarting", "subclass", "subclass with initial state"):
        with pytest.raises(RuntimeError, match="undefined"):
            _ = stream.state
    else:
        assert_close(layer(x, stream.state)[0][:, ROWS], layer(x)[0][:, ROWS])


def test_rejected_chunk_keeps_the_state():
    stream, x = gw.GRU(4, 4).stream(), torch.randn(2, 3, 4)
    stream(x)
    state = stream.state
    with pytest.raises(RuntimeError, match="sequence length"):
        stream(x[:0])
    assert_close(stream.state, state)
