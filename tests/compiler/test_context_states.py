"""A state that every step returns unchanged is read in place, and is not saved for each token."""

import pytest
import torch
from torch import nn

import gatework as gw
from gatework.backends.batch_layout import make_padded_layout
from tests.support import assert_close_by_norm, compute_outputs_and_gradients


class AttentionCell(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.query = nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x, state):
        h, flat_memory = state
        memory = flat_memory.view(len(x), -1, h.shape[1])
        weights = (memory @ self.query(torch.cat([x, h], 1))[..., None]).softmax(1)
        return (weights * memory).sum(1).tanh(), flat_memory


@pytest.mark.parametrize("lengths", [None, [2, 0, 5]])
def test_attention_over_a_constant_state_matches_the_float64_loop(lengths):
    layer, x = gw.Recurrent(AttentionCell, 3, 10, bidirectional=True), torch.randn(5, 3, 3)
    state = torch.randn(2, 3, 10), torch.randn(2, 3, 7 * 10)
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(layer, x, state, lengths=lengths)
    with gw.backend("reference"):
        expected = compute_outputs_and_gradients(layer.double(), x, state, lengths=lengths)
    assert_close_by_norm(actual, expected)


def test_saved_values_hold_no_copy_of_a_constant_state():
    layer, memory_size = gw.Recurrent(AttentionCell(3, 64)), 100 * 64
    layer(torch.randn(13, 2, 3), (torch.randn(2, 64), torch.randn(2, memory_size)))
    executable = list(make_padded_layout(13, 2).executables.values())[-1]
    assert 0 < executable.saved_size < 13 * 2 * memory_size / 8
