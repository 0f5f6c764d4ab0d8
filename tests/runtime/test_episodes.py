"""`lengths` and `resets`: each episode of each row matches a separate call on that episode."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map

import gatework as gw
from gatework.layers import CELLS
from tests.layers import user_cells
from tests.layers.reference_loop import copy_as_float64, run_episodes
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

STEP_COUNT, I, H = 6, user_cells.I, user_cells.H
LENGTHS = [4, 6, 1, 6, 3, 5]
RESETS = torch.tensor(
    [
        [1, 0, 1, 0, 0, 0],  # at step 0
        [0, 0, 1, 1, 1, 0],  # consecutive
        [1, 1, 0, 0, 0, 0],  # on a row's only step, and in its padding
        [0, 0, 0, 0, 0, 1],  # at the last step
        [0, 0, 0, 1, 0, 0],  # only in the padding
        [1, 1, 1, 1, 1, 1],
    ]
).T.bool()
USER_CELLS = {
    "learned initial state": user_cells.LearnedInitialState,
    "first step differs": user_cells.FirstStepDiffers,
    "input-dependent initial state": user_cells.InputDependentInitialState,
    "ones initial state": user_cells.NormedLSTM,
    "unread state": user_cells.SRU,
    "mixed state widths": user_cells.DelayLine,
}


class SingleStepCell(nn.Module):
    """One direction of a built-in layer as a cell, which sees neither lengths nor resets."""

    def __init__(self, name, weights):
        super().__init__()
        self.layer, self.weights = CELLS[name](I, H).double(), weights

    def forward(self, x, state):
        args = x[None], index_state(state, None)
        return index_state(torch.func.functional_call(self.layer, self.weights, args)[1], 0)


class PerEpisodeReference(nn.Module):
    """Runs each episode separately with a float64 copy of a bidirectional layer's parameters."""

    def __init__(self, name, layer):
        super().__init__()
        float64_layer = copy_as_float64(layer)
        self._parameters, self._modules = float64_layer._parameters, float64_layer._modules
        vars(self)["directions"] = (
            list(float64_layer.cells)
            if name in USER_CELLS
            else [
                SingleStepCell(
                    name,
                    {
                        n.removesuffix(suffix): p
                        for n, p in float64_layer.named_parameters()
                        if n.endswith(f"0{suffix}")
                    },
                )
                for suffix in ("", "_reverse")
            ]
        )

    def forward(self, x, state, lengths, resets):
        with gw.backend("reference"):
            runs = [
                run_episodes(cell, x, index_state(state, d), lengths, resets, reverse=d == 1)
                for d, cell in enumerate(self.directions)
            ]
        outputs, final_states = zip(*runs)
        return torch.cat(outputs, -1), tree_map(lambda *parts: torch.stack(parts), *final_states)


def index_state(state, index):
    return None if state is None else tree_map(lambda t: t[index], state)


def make_layer(name):
    if name in CELLS:
        return CELLS[name](I, H, bidirectional=True)
    return gw.Recurrent(lambda *_: USER_CELLS[name](), I, H, bidirectional=True)


def make_random_state(layer, x):
    return tree_map(torch.randn_like, layer(x)[1])


def fill_padding_with_nan(x, lengths):
    return x.masked_fill((torch.arange(len(x))[:, None] >= torch.tensor(lengths))[..., None], torch.nan)


@pytest.mark.parametrize("resets", [None, RESETS], ids=["lengths", "resets"])
@pytest.mark.parametrize("name", [*CELLS, *USER_CELLS])
def test_lengths_and_resets_match_per_episode_calls(name, resets):
    layer, x = make_layer(name), torch.randn(STEP_COUNT, len(LENGTHS), I)
    for state in None, make_random_state(layer, x):
        args = fill_padding_with_nan(x, LENGTHS), state
        expected = compute_outputs_and_gradients(
            PerEpisodeReference(name, layer), *args, lengths=LENGTHS, resets=resets
        )
        for backend in "cpu", "reference":
            with gw.backend(backend):
                assert_close_by_norm(
                    compute_outputs_and_gradients(layer, *args, lengths=LENGTHS, resets=resets), expected
                )


class PackingWrapper(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self._parameters = [layer], dict(layer.named_parameters())

    def forward(self, x, state, lengths, resets):
        x, resets = (pack_padded_sequence(t, lengths, enforce_sorted=False) for t in (x, resets))
        output, state = self.layer[0](x, state, resets=resets)
        return pad_packed_sequence(output)[0], state


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["lstm", "learned initial state", "first step differs"])
def test_packed_resets_match_per_episode_calls(name, backend):
    layer, x = make_layer(name), torch.randn(STEP_COUNT, len(LENGTHS), I)
    for state in None, make_random_state(layer, x):
        expected = compute_outputs_and_gradients(
            PerEpisodeReference(name, layer), x, state, lengths=LENGTHS, resets=RESETS
        )
        with gw.backend(backend):
            assert_close_by_norm(
                compute_outputs_and_gradients(
                    PackingWrapper(layer), x, state, lengths=LENGTHS, resets=RESETS
                ),
                expected,
            )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("add_reset_input", [False, True])
@pytest.mark.parametrize("lengths", [[0, 3, 0, 6, 2, 0], [0] * 6], ids=["some", "all"])
@pytest.mark.parametrize("name", ["lstm", "learned initial state"])
def test_zero_length_row_outputs_zeros_and_keeps_state(name, lengths, add_reset_input, backend):
    layer, x, empty = make_layer(name), torch.randn(STEP_COUNT, 6, I), torch.tensor(lengths) == 0
    options = {"lengths": lengths, "resets": RESETS if add_reset_input else None}
    state = make_random_state(layer, x)
    with gw.backend(backend):
        output, final_state = layer(fill_padding_with_nan(x, lengths), state, **options)
        _, default_final_state = layer(fill_padding_with_nan(x, lengths), **options)
    assert not output[:, empty].any() and output.isfinite().all()
    torch.testing.assert_close([t[:, empty] for t in final_state], [t[:, empty] for t in state])
    initial_state = (
        torch.stack([cell.h0.tanh() for cell in layer.cells]) if name in USER_CELLS else torch.zeros(2, H)
    )
    torch.testing.assert_close(
        default_final_state[0][:, empty], initial_state[:, None].expand(-1, int(empty.sum()), -1)
    )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["gru", "layer-norm", "learned initial state", "first step differs"])
def test_resets_block_values_and_gradients_between_episodes(name, backend):
    layer, x = make_layer(name), torch.randn(STEP_COUNT, 2, I)
    resets = torch.zeros(STEP_COUNT, 2, dtype=torch.bool).index_fill(0, torch.tensor([2, 4]), True)
    x[:2], x[4:] = torch.nan, torch.nan
    with gw.backend(backend):
        assert layer(x, resets=resets)[0][2:4].isfinite().all()
        x = x.nan_to_num(0.5).requires_grad_()
        layer(x, resets=resets)[0][2:4].sum().backward()
    assert x.grad[2:4].all() and not x.grad[:2].any() and not x.grad[4:].any()


def test_batch_first_stack_applies_lengths_and_resets_to_every_layer():
    layer = gw.LSTM(I, H, num_layers=3, bidirectional=True, batch_first=True)
    x, resets = torch.randn(1, STEP_COUNT, I), torch.tensor([[0, 0, 1, 0, 0, 1]]).bool()
    episode_outputs = [layer(x[:, :2])[0], layer(x[:, 2:5])[0], torch.zeros(1, 1, 2 * H)]
    torch.testing.assert_close(layer(x, lengths=[5], resets=resets)[0], torch.cat(episode_outputs, 1))


@pytest.mark.parametrize("name", ["lstm", "mixed state widths"])
def test_return_steps_matches_final_states_of_prefixes(name):
    layer = gw.LSTM(I, H) if name == "lstm" else gw.Recurrent(lambda *_: USER_CELLS[name](), I, H)
    x = fill_padding_with_nan(torch.randn(STEP_COUNT, len(LENGTHS), I), LENGTHS).requires_grad_()
    with gw.backend("cpu"):
        _, final_state, (steps,) = layer(x, lengths=LENGTHS, return_steps=True)
        prefix_states = [layer(x, lengths=[min(t + 1, n) for n in LENGTHS])[1] for t in range(STEP_COUNT)]
    valid_mask, actual, expected = ~x[..., :1].isnan(), {}, {}
    for (key, value), parts in zip(steps.items(), zip(*prefix_states)):
        grad_output = torch.randn_like(value)
        for results, tensor in (actual, value), (expected, torch.cat(parts) * valid_mask):
            tensor = tensor + x.new_zeros((), requires_grad=True)  # a state can be constant
            grads = torch.autograd.grad(
                tensor, [x, *layer.parameters()], grad_output, True, materialize_grads=True
            )
            results |= {key: tensor, **{f"{key} {i}": grad for i, grad in enumerate(grads)}}
    assert len(steps) >= len(final_state)
    assert_close_by_norm(actual, expected)


def test_return_steps_uses_named_tuple_fields_and_input_packing():
    x = pack_padded_sequence(torch.randn(STEP_COUNT, len(LENGTHS), I), LENGTHS, enforce_sorted=False)
    output, _, (steps,) = make_layer("ones initial state")(x, return_steps=True)
    assert list(steps) == ["h", "c"] and steps["c"].data.shape == (sum(LENGTHS), 2 * H)
    assert torch.equal(steps["h"].data, output.data) and torch.equal(
        steps["c"].sorted_indices, x.sorted_indices
    )


@pytest.mark.parametrize("reset_after", [False, True])
def test_return_steps_gru_gates_reproduce_output(reset_after):
    output, _, (s,) = gw.GRU(I, H, reset_after=reset_after)(torch.randn(STEP_COUNT, 3, I), return_steps=True)
    torch.testing.assert_close(output[1:], s["z"][1:] * output[:-1] + (1 - s["z"][1:]) * s["n"][1:])
