"""A reference Python loop over a user cell. It shares no code with the library."""

import copy
import itertools

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import gatework as gw
from tests.support import assert_close_by_norm, compute_outputs_and_gradients


class ReferenceLoop(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, state=None):
        return run_loop(self.cell, x, state)


def run_loop(cell, x, state):
    outputs = []
    for step in x:
        state = cell(step, state)
        outputs.append(tree_leaves(state)[0])
    return torch.stack(outputs), state


def run_episodes(cell, x, state, lengths, resets, reverse=False):
    """Run each episode of each batch row separately, and concatenate the results."""
    outputs, final_states = [], []
    for row, length in enumerate(lengths):
        reset_steps = [] if resets is None else resets[:length, row].nonzero().flatten().tolist()
        episodes = [x[a:b, row : row + 1] for a, b in itertools.pairwise(sorted({0, *reset_steps, length}))]
        initial_state = None if state is None else tree_map(lambda t, row=row: t[row : row + 1], state)
        parts = []
        if 0 in reset_steps and not reverse:
            initial_state = None
        for episode in [episode.flip(0) for episode in episodes[::-1]] if reverse else episodes:
            part, final_state = run_loop(cell, episode, initial_state)
            parts.append(part)
            initial_state = None
        padding = x.new_zeros(len(x) - length, 1, tree_leaves(final_state)[0].shape[1])
        outputs.append(torch.cat([*([part.flip(0) for part in parts[::-1]] if reverse else parts), padding]))
        final_states.append(final_state)
    return torch.cat(outputs, 1), tree_map(lambda *rows: torch.cat(rows), *final_states)


class EpisodeLoop(ReferenceLoop):
    def forward(self, x, state, lengths, resets):
        return run_episodes(self.cell, x, state, lengths, resets)


class FunctionCell(nn.Module):
    """A cell whose state is a function of its input."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, state):
        return self.function(x)


def copy_as_float64(module):
    return copy.deepcopy(module).double()


def assert_fused_matches_loop(layer, x, state=None):
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(layer, x, state)
        with torch.no_grad():
            inference_output = layer(x, state)[0]
    expected = compute_outputs_and_gradients(ReferenceLoop(layer.cell), x, state)
    assert_close_by_norm(
        actual | {"inference output": inference_output}, expected | {"inference output": expected["output"]}
    )
