import copy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gatework as gw
from gatework.layers import CELLS
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

REGULARIZERS = {"recurrent_dropout": 0.3, "weight_dropout": 0.3, "zoneout": 0.3}


def run_with_seed(seed, backend, *args, **options):
    torch.manual_seed(seed)
    with gw.backend(backend):
        return compute_outputs_and_gradients(*args, **options)


@pytest.mark.parametrize("name", CELLS)
def test_regularizers_are_reproducible_under_seed_across_backends(name):
    layer, x, lengths = (
        CELLS[name](5, 17, bidirectional=True, **REGULARIZERS),
        torch.randn(6, 3, 5),
        [4, 6, 0],
    )
    first, repeated, other = (run_with_seed(seed, "cpu", layer, x, lengths=lengths) for seed in (1, 1, 2))
    torch.testing.assert_close(first, repeated, rtol=0, atol=0)
    assert not torch.allclose(first["output"], other["output"])
    assert_close_by_norm(first, run_with_seed(1, "reference", layer, x, lengths=lengths))


def test_eval_mode_disables_dropout_and_uses_zoneout_expectation():
    layer, x = gw.LSTM(5, 17, **REGULARIZERS).eval(), torch.randn(6, 3, 5)
    torch_layer = torch.nn.LSTM(5, 17)
    torch_layer.load_state_dict(layer.state_dict())
    state, expected = (torch.zeros(1, 3, 17),) * 2, []
    for step in x.split(1):
        state = tuple(0.3 * old + 0.7 * new for old, new in zip(state, torch_layer(step, state)[1]))
        expected.append(state[0])
    with gw.backend("cpu"):
        torch.testing.assert_close(layer(x), (torch.cat(expected), state))


def make_accumulator_layer(**options):
    """A layer whose step is h = h + x, for positive x."""
    layer = gw.RNN(40, 40, nonlinearity="relu", bias=False, **options)
    for weight in layer.parameters():
        torch.nn.init.eye_(weight)
    return layer


@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_dropout_uses_one_mask_per_sequence(packed):
    x, lengths = torch.ones(5, 50, 40), torch.tensor([5, 4] * 25)
    layer_input = pack_padded_sequence(x, lengths, enforce_sorted=False) if packed else x
    output = make_accumulator_layer(recurrent_dropout=0.2)(layer_input)[0]
    output = (pad_packed_sequence(output)[0] if packed else output)[:4]
    masks = (output[1:] - 1) / output[:-1]
    torch.testing.assert_close(masks, 1.25 * (masks[:1] > 0).expand_as(masks))
    assert (masks == 0).float().mean().item() == pytest.approx(0.2, abs=0.03)
    assert len(masks[0].unique(dim=0)) > 45


def test_recurrent_dropout_does_not_mask_gru_carry():
    layer, x, h = gw.GRU(5, 17, recurrent_dropout=1.0), torch.randn(4, 3, 5), torch.randn(1, 3, 17)
    non_recurrent = copy.deepcopy(layer).eval()
    torch.nn.init.zeros_(non_recurrent.weight_hh_l0)
    torch.testing.assert_close(layer(x, h), non_recurrent(x, h))


def test_weight_dropout_uses_one_mask_per_call():
    layer, x = gw.LSTM(5, 32, weight_dropout=0.25), torch.randn(6, 3, 5)
    output = layer(x)[0]
    output.sum().backward()
    keep_mask = layer.weight_hh_l0.grad != 0
    torch_layer = torch.nn.LSTM(5, 32)
    torch_layer.load_state_dict(layer.state_dict() | {"weight_hh_l0": layer.weight_hh_l0 * keep_mask / 0.75})
    torch.testing.assert_close(output, torch_layer(x)[0])
    assert keep_mask.float().mean().item() == pytest.approx(0.75, abs=0.03)


def test_zoneout_samples_independently_per_state_and_step():
    *_, (steps,) = gw.LSTM(5, 40, zoneout=0.3)(torch.randn(40, 20, 5), return_steps=True)
    h, c = (steps[name][1:] == steps[name][:-1] for name in "hc")
    fractions = [unchanged.float().mean().item() for unchanged in (h, c, h & c, h[1:] & h[:-1])]
    assert fractions == pytest.approx([0.3, 0.3, 0.09, 0.09], abs=0.015)


@pytest.mark.parametrize("name", REGULARIZERS)
def test_constructor_rejects_probability_above_one(name):
    with pytest.raises(ValueError, match=name):
        gw.GRU(3, 4, **{name: 1.5})
