"""Cells built from a function, and the Python loop that defines their results."""

import warnings

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves


class StepCell(nn.Module):
    """Calls `step(cell, x, state)`. `setting` is any object that `step` reads."""

    def __init__(self, step, setting=None):
        super().__init__()
        self.linear, self.weight = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4) / 2)
        self.step, self.setting = step, setting

    def forward(self, x, state):
        return self.step(self, x, torch.zeros_like(x) if state is None else state)


class ScaledCell(StepCell):
    """An Elman cell whose result is multiplied by `step(cell, x)`."""

    def forward(self, x, h):
        h = torch.zeros_like(x) if h is None else h
        return torch.tanh(self.linear(x) + h @ self.weight) * self.step(self, x)


def run_loop(cell, x, state=None):
    outputs = []
    for x_step in x:
        state = cell(x_step, state)
        outputs.append(tree_leaves(state)[0])
    return torch.stack(outputs), state


def assert_matches_loop(layer, x):
    """Compare the outputs and the parameters' gradients, including which of those are None."""
    results, parameters = [], list(layer.parameters())
    for output, _ in (layer(x), run_loop(layer.cell, x)):
        results.append([output, *torch.autograd.grad(output.sum(), parameters, allow_unused=True)])
    assert_close(*results, rtol=1e-3, atol=1e-4)


def collect_warnings(function):
    """Return the messages of the warnings that `function()` issues, without deduplication."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught]
