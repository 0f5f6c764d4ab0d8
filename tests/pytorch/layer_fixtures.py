"""Built-in, accelerated and user-defined layers, each with a float64 reference in plain PyTorch."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import gatework as gw
from tests.support import assert_close_by_norm

INPUT_SIZE, HIDDEN_SIZE = 5, 7


class LeakyCell(nn.Module):
    """A user cell with a float attribute, two dependent matmuls and a learned initial state."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.gate = nn.Linear(input_size + hidden_size, hidden_size)
        self.new = nn.Linear(input_size + hidden_size, hidden_size)
        self.start = nn.Parameter(torch.randn(hidden_size))
        self.rate = 0.75

    def forward(self, x, h):
        h = self.start.expand(x.shape[0], -1) if h is None else h
        f = self.rate * torch.sigmoid(self.gate(torch.cat([x, h], 1)))
        return (1 - f) * h + f * torch.tanh(self.new(torch.cat([x, f * h], 1)))


class SortingCell(LeakyCell):
    def forward(self, x, h):
        return super().forward(x, h).sort(1).values


class CumsumCell(LeakyCell):
    """A cell whose trace has constant tensors and a weight prologue."""

    def forward(self, x, h):
        return super().forward(x, h).cumsum(1).tanh() * self.start.sigmoid().flip(0)


class ReferenceLoop(nn.Module):
    """The Python loop that defines the semantics of `Recurrent(cell)`."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, state=None):
        outputs = []
        for step in x:
            state = self.cell(step, state)
            outputs.append(tree_leaves(state)[0])
        return torch.stack(outputs), state


def make_layer_pair(kind):
    """Return a layer of `kind` and a float64 reference with the same weights."""
    if kind in ("leaky", "lstm cell"):
        cell = (LeakyCell if kind == "leaky" else nn.LSTMCell)(INPUT_SIZE, HIDDEN_SIZE)
        return gw.Recurrent(cell), ReferenceLoop(copy.deepcopy(cell)).double()
    name = kind.split()[-1].upper()
    reference = getattr(nn, name)(INPUT_SIZE, HIDDEN_SIZE, 2, bidirectional=True)
    if kind.startswith("accelerated"):
        return gw.accelerate(copy.deepcopy(reference)), reference.double()
    layer = getattr(gw, name)(INPUT_SIZE, HIDDEN_SIZE, 2, bidirectional=True)
    layer.load_state_dict(reference.state_dict())
    return layer, reference.double()


LAYER_KINDS = ["lstm", "gru", "accelerated lstm", "accelerated rnn", "leaky", "lstm cell"]


def make_random_state(layer, x):
    with torch.no_grad():
        return tree_map(torch.randn_like, layer(x)[1])


def assert_trees_close(actual, expected, tolerance=2e-5):
    """Apply `assert_close_by_norm` to the leaves of two pytrees."""
    assert_close_by_norm(*(dict(enumerate(tree_leaves(tree))) for tree in (actual, expected)), tolerance)


class Model(nn.Module):
    """Wraps a layer as a submodule, since Dynamo has fewer restrictions on the root module."""

    def __init__(self, layer):
        super().__init__()
        self.projection, self.layer = nn.Linear(INPUT_SIZE, INPUT_SIZE), layer

    def forward(self, x, state=None, lengths=None, resets=None):
        options = {name: v for name, v in (("lengths", lengths), ("resets", resets)) if v is not None}
        y, state = self.layer(self.projection(x), state, **options)
        return 2 * y, state
