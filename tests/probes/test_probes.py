"""The probes' tasks and measurements, compared with analytic and float64 references."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import gatework as gw
from gatework import layers, probes
from gatework.errors import InputError
from gatework.probes.cell_configs import resolve_cells
from gatework.probes.gradient_flow import compute_gradient_norms
from gatework.probes.long_range_tasks import (
    ADDING,
    compute_last_output,
    sample_adding_batch,
    sample_recall_batch,
)
from gatework.probes.reverse_copy_task import EncoderDecoder
from gatework.report import plot
from tests.classify.synthetic_data import LeakyCell
from tests.lm.texts import generate_sentences


class HalvingCell(nn.Module):
    """A cell whose gradient at distance n is exactly 0.5 ** n."""

    def __init__(self, input_size, hidden_size):
        super().__init__()

    def forward(self, x, h):
        return x if h is None else 0.5 * h + x


class ExplodingCell(LeakyCell):
    def forward(self, x, h):
        return super().forward(x, h) * 1e6


def test_gradient_norms_match_closed_form():
    result = probes.gradients(HalvingCell, distance=100, seeds=2)
    (norms,) = result.panels[0].values.values()
    np.testing.assert_allclose(norms, [0.5 ** np.arange(101)] * 2, rtol=1e-5)
    assert result.headings[-1] == "100" and result.rows[0][-1] == "7.9e-31"


def test_legend_includes_cell_defined_in_main():
    result = probes.gradients(type("Mine", (HalvingCell,), {"__module__": "__main__"}), distance=3, seeds=1)
    assert [text.get_text().strip() for text in plot(result).axes[0].get_legend().texts] == ["__main__:Mine"]


def test_gradient_norms_match_torch_in_float64(monkeypatch):
    layer, reference_layer, x = gw.LSTM(4, 8), nn.LSTM(4, 8), torch.randn(30, 3, 4)
    reference_layer.load_state_dict(layer.state_dict())
    cotangent = torch.randn(3, 8)
    monkeypatch.setattr(torch, "randn_like", lambda output: cotangent.to(output))
    expected = compute_gradient_norms(reference_layer.double(), x.double())
    np.testing.assert_allclose(compute_gradient_norms(layer, x), expected, rtol=1e-3)


def test_forget_bias_slows_gradient_decay_reproducibly():
    rng_state = torch.get_rng_state()
    options = {"forget_biases": [1, 4], "distance": 40, "hidden_size": 8, "seeds": 2}
    result = probes.gradients(["rnn", "lstm"], **options)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert [row[0] for row in result.rows] == ["rnn", "lstm", "lstm, bias +1", "lstm, bias +4"]
    distant_norms = np.array([norms[:, -1] for norms in result.panels[1].values.values()])
    assert (distant_norms[1:] > 10 * distant_norms[:-1]).all() and distant_norms[0, 0] != distant_norms[0, 1]
    assert probes.gradients(["rnn", "lstm"], **options).rows == result.rows


@pytest.mark.parametrize("name", layers.CELLS)
def test_bias_is_added_to_forget_gate(name):
    (cell,) = resolve_cells(name)
    assert cell.has_forget_gate == (name not in ("rnn", "lstm1997"))
    if cell.has_forget_gate:
        with gw.backend("reference"):
            steps = cell.with_bias(20).build_layer(3, 5)(torch.randn(4, 2, 3), return_steps=True)[2][0]
        assert steps["z" if "gru" in name else "f"].min() > 0.999
        assert steps["r" if "gru" in name else "o"].mean() < 0.9


def test_task_targets_depend_only_on_prefix():
    x, cue = sample_recall_batch(7, 500)
    symbols = x.argmax(2)
    assert len(x) == 9 and torch.equal(symbols[0], cue) and len(cue.unique()) == 8
    assert symbols[1:].min() == 8 and symbols[-1].unique().tolist() == [16]

    x, total = sample_adding_batch(7, 4000)
    assert len(x) == 18 and (x[:10, :, 1].sum(0) == 2).all() and not x[10:, :, 1].any()
    assert total[0].item() == pytest.approx(x[x[:, 0, 1] == 1, 0, 0].sum().item())
    assert total.var().item() == pytest.approx(10 * ADDING.loss_threshold, rel=0.1)


def test_window_truncates_gradient_but_preserves_state():
    layer, x = gw.LSTM(3, 5), torch.randn(9, 2, 3, requires_grad=True)
    truncated, full = compute_last_output(layer, x, 4), compute_last_output(layer, x, 0)
    torch.testing.assert_close(truncated, full)
    has_gradient = [torch.autograd.grad(y.sum(), x)[0].flatten(1).any(1).tolist() for y in (truncated, full)]
    assert has_gradient == [[False] * 5 + [True] * 4, [True] * 9]


def test_longest_gap_is_last_before_failure():
    result = probes.recall(["lstm", LeakyCell], gaps=[1, 60], forget_biases=[], window=0, steps=120, seeds=1)
    assert result.rows == [["lstm", "1"], ["tests.classify.synthetic_data:LeakyCell", "1"]]
    assert probes.adding("lstm", gaps=[1], forget_biases=[], window=0, steps=12, seeds=1).rows == [
        ["lstm", "0"]
    ]


def test_reverse_copy_learns_short_sequences_without_target_leakage():
    options = {"embedding_sizes": [8], "vocabulary": 4, "parameters": 2000, "steps": 150, "seeds": 1}
    ((short, long),) = probes.reverse_copy("lstm", lengths=[2, 40], **options).panels[0].values["lstm"]
    assert short < 0.1 and 0.7 * math.log(4) < long < 1.02 * math.log(4)


def test_hidden_size_is_largest_within_parameter_budget():
    def count_parameters(hidden_size):  # embeddings, two LSTMs and the output layer
        return 11 * 8 + 2 * 4 * hidden_size * (8 + hidden_size + 2) + 10 * (hidden_size + 1)

    lstm, custom = resolve_cells(["lstm", nn.LSTMCell])
    hidden_size, custom_size = (
        cell.find_hidden_size(partial(EncoderDecoder, cell, 10, 8), 5000)[0] for cell in (lstm, custom)
    )
    assert custom_size == hidden_size // 4 * 4 != hidden_size
    assert count_parameters(hidden_size) <= 5000 < count_parameters(hidden_size + 1)


def test_mogrifier_ablations_share_parameter_budget():
    sizes = {"hidden_size": 24, "embedding_size": 4, "rank": 2}
    with gw.backend("reference"):  # compiling eleven cells would take longer than these few steps
        result = probes.mogrifier(iter(generate_sentences(20)), cells=[LeakyCell], steps=2, seeds=1, **sizes)
    assert len(result.rows) == 11 and result.rows[0][:2] == ["LSTM", "24"]
    budget, *parameter_counts = (int(row[2].replace(",", "")) for row in result.rows)
    assert all(0.85 * budget < parameters <= budget for parameters in parameter_counts)
    bits = result.panels[1].values
    assert len({float(values[0]) for values in bits.values()}) == len(bits) == 6


def test_diverged_trial_does_not_abort_other_trials():
    sizes = {"hidden_size": 12, "embedding_size": 4, "rank": 1}
    with gw.backend("reference"):
        result = probes.mogrifier(generate_sentences(2), cells=[ExplodingCell], steps=1, seeds=1, **sizes)
    assert result.rows[-1][-1] == "1 of 1 diverged" and float(result.rows[0][-1]) > 0
    assert len(plot(result).axes) == 2


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: probes.gradients("lsmt"), "Unknown cell"),
        (lambda: probes.gradients("none"), "needs a cell"),
        (lambda: probes.gradients(seeds=0), "seeds cannot be 0"),
        (lambda: probes.gradients(forget_biases=[math.nan]), "forget_bias cannot be nan"),
        (lambda: probes.adding("rnn", forget_biases=[2]), "needs a built-in cell with a forget gate"),
        (lambda: probes.recall(gaps=[5, -1]), "gap cannot be -1"),
        (lambda: probes.reverse_copy(parameters=10), "Choose a larger size"),
        (lambda: probes.mogrifier("-"), "regular file"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
